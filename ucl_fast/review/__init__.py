"""The web page on which a person reviews a discovery."""
