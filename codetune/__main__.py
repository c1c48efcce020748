"""`python -m codetune`, which is how torchrun and deepspeed start the command."""

from codetune.cli import main

if __name__ == "__main__":
    main()
