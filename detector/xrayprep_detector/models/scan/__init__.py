"""The four-direction selective scan: its pixel orders, the operation and a portable form."""
