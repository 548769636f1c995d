"""The pipeline from a traced graph to programs, and its options. It knows nothing of Dynamo."""
