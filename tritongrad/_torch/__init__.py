"""Every private name of torch that tritongrad uses, by subject.

Each subject has a probe, which checks on first use that its names still behave as they should. Callers ask the probe
first, and use torch's own op when the answer is no.
"""
