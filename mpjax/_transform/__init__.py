"""The transform: trace, flatten, recognise, decide, emit."""
