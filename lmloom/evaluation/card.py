"""A version's model card. It may become public, so it holds no record text, query or path."""

from lmloom.base.plurals import plural
from lmloom.evaluation.scores import exports_in, labels_of, shown
from lmloom.stored.registry import Description


def card(manifest: Description) -> str:
    from huggingface_hub import ModelCardData

    params, metrics, base = manifest["params"], manifest["metrics"], manifest["base"]
    scores, trained, protocol = metrics["evaluate"], metrics["train"], metrics["evaluate"]["protocol"]
    on_hub = base["reference"] if base and "revision" in base else None
    start = f"`{on_hub}`" if on_hub else "a model of the team's own" if base else "scratch"
    method = f"LoRA of rank {params['model']['lora']['r']}" if params["model"]["lora"] else "all weights trained"
    columns = {"This model": scores, **exports_in(scores), **({"Base model": scores["base"]} if scores["base"] else {})}
    count = scores.get("answers", {}).get("records")
    answered = [f"The model answered {count:,} of these records, with greedy decoding."] if count else []
    records = metrics["ingest"]["train"] - metrics["tokenize"].get("replay", {}).get("left_out", 0)
    blend = trained.get("blend")
    blended = [f"Each weight is {blend:.0%} its trained value, and {1 - blend:.0%} its earlier value."] if blend else []
    head = ModelCardData(
        library_name="transformers", pipeline_tag="text-generation", base_model=on_hub, tags=["lmloom"]
    )
    lines = [
        f"---\n{head.to_yaml()}\n---",
        "",
        f"# {manifest['name']}, version {manifest['version']}",
        "",
        f"This model was trained from {start} ({method}) on {plural(records, 'record')}.",
        f"Training took {plural(trained['steps'], 'step')} and {trained['input_tokens']:,} tokens.",
        *blended,
        "",
        "## Test results",
        "",
        f"The test has {plural(scores['documents'], 'held-out record')}. Each record was scored alone in",
        f"{protocol['precision']}, with a window of {protocol['window']} tokens and a stride of {protocol['stride']}.",
        *answered,
        "",
        f"| | {' | '.join(columns)} |",
        "|---" * (len(columns) + 1) + "|",
        *(
            f"| {label} | {' | '.join(shown(each, name) for each in columns.values())} |"
            for name, label in labels_of(scores).items()
        ),
        "",
        "## Limits",
        "",
        "These results show how well the model does on records like its training data. They do not show that what it",
        "writes is true or safe. A model can repeat what it was trained on.",
    ]
    return "\n".join(lines) + "\n"
