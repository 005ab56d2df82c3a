"""The page's figures, as inline SVG. The style sheet gives every colour, by class."""
