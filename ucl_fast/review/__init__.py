"""Serves the web page on which a person reviews a discovery.

`server` hands each request to the `ReviewSession`. `actions` turns it into a step of the draft,
`DraftView` shows where the rows are after all steps, and `plan` says what Apply would do.
"""
