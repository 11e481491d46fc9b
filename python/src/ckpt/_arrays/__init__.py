"""Arrays of each library, and their copies to and from shared memory."""
