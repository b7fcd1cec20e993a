"""The six stages. Each is a plain function that knows neither Prefect nor DVC."""
