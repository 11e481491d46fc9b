//go:build !race

package mem

import "sync"

// A Pool holds large values for reuse.
type Pool = sync.Pool
