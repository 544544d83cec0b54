"""The measurements behind the figures in the docs. The scripts in eval/ call them."""
