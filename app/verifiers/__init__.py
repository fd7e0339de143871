"""Trained verifiers, as the service uses them. Needs only numpy and safetensors."""
