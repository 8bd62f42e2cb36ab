"""All that depends on the insides of other libraries: patches, private calls, and what differs between versions."""
