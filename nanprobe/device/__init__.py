"""The probe op and its buffers. The device decides and copies; the host only reads back."""
