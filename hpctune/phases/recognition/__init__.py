"""The default method: labelling a trace with a trained model."""
