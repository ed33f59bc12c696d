"""Making the prompts and conversations that a level sends."""
