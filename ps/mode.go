package ps

// A Mode says when pushes take effect.
type Mode string

// The modes. The empty one is Async.
const (
	// Async applies a push before it returns.
	Async Mode = "async"
	// Sync holds pushes until Step, which applies them in trainer order.
	Sync Mode = "sync"
	// Geo, for sparse tables, adds pushed differences to plain rows and tells
	// every trainer which rows changed.
	Geo Mode = "geo"
)
