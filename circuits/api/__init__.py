"""The public verbs. They turn names into objects, check input and call the layers below."""
