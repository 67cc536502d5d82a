"""These modules turn the labels that users give, or the result of clustering, into class ids."""
