package checkpoint

import (
	"syscall"

	"github.com/ckpt/ckpt/checkpoint/internal/tier"
)

// Signal is a SIGTERM to this Loop alone. A real one cannot enter virtual time.
func (l *Loop) Signal() {
	select {
	case l.signals <- syscall.SIGTERM:
	default:
	}
}

// SetMaxInlineBytes lets a small save take format 2, as one of 400 GB would.
func (s *Saver) SetMaxInlineBytes(n int64) { s.maxInlineBytes = n }

// SetTiers replaces the kinds of tier that a Saver is opened with.
func (o *Options) SetTiers(kinds ...tier.Kind) { o.tiers = kinds }

// SetRecheckBytes lets a small save read back only a part of its bases, as a large one does.
func (s *Saver) SetRecheckBytes(n int64) { s.writer.Recheck.Bytes = n }
