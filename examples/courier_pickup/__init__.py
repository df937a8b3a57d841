"""An escalation when a courier does not collect a parcel."""
