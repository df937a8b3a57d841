"""The index of the values that live sagas can be found by."""
