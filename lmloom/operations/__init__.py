"""What keeps an unattended project in order: notifications, and clearing old files away."""
