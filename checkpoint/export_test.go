package checkpoint

import (
	"context"
	"syscall"

	"github.com/ckpt/ckpt/checkpoint/internal/collective"
	"github.com/ckpt/ckpt/checkpoint/internal/peer"
	"github.com/ckpt/ckpt/checkpoint/internal/tier"
	"github.com/ckpt/ckpt/fs"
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

// SetMemory replaces the network, and wraps the disk, of the saves to memory.
func (o *Options) SetMemory(listen func(context.Context, string) (peer.Endpoint, error), wrap func(fs.FS) fs.FS) {
	o.memory.Listen, o.memory.Wrap = listen, wrap
}

// UseLinks gives the Saver's rounds a link, as MemoryCopies does.
func (s *Saver) UseLinks(link peer.Endpoint, hub *collective.Hub) { s.writer.Group.UseLinks(link, hub) }

// SetRecheckBytes lets a small save read back only a part of its bases, as a large one does.
func (s *Saver) SetRecheckBytes(n int64) { s.writer.Recheck.Bytes = n }
