"""What is dropped or changed before tokenizing. steps.py has the order."""
