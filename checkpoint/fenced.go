package checkpoint

import "context"

// IsFenced reports whether another writer is known to have opened the root, so that every
// save would fail with [ErrFenced]. It asks the store, and is false if that does not answer.
func (s *Saver) IsFenced(ctx context.Context) bool {
	return s.fenced.Load() || s.ledger.IsFenced(ctx, s.owner)
}
