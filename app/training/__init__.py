"""The training loop, the verifier and the inverter."""
