"""One file for each seam at which a site watches SGLang."""
