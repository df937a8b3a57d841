"""The failed list: finding its entries, and retrying or discarding them."""
