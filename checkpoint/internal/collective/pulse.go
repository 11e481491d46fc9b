package collective

import (
	"context"
	"path"
	"strconv"
	"sync/atomic"
	"time"

	"github.com/ckpt/ckpt/internal/wait"
)

// A Pulse lets a rank that waits tell a slow rank from a dead one. A rank that is moving
// bytes publishes a beat, unless another has just done so. The beats are numbered from 1.
type Pulse struct {
	group Group
	heard atomic.Int64 // the highest beat so far
}

// NewPulse returns the Pulse of a Group that is the root's writer, or nil for a lone rank.
func (g Group) NewPulse() *Pulse {
	if g.WorldSize == 1 {
		return nil
	}
	return &Pulse{group: g}
}

// Interval is the time between two exchanges.
func (p *Pulse) Interval() time.Duration {
	return max(time.Second, time.Duration(p.group.WorldSize)*time.Second/steadyPollRate)
}

// Exchange reports whether another rank has published a beat since the last call.
func (p *Pulse) Exchange(ctx context.Context, isMoving bool) (othersAreMoving bool) {
	ctx, cancel := wait.WithTimeout(ctx, 2*p.Interval())
	defer cancel()
	dir := path.Join(p.group.job, "beats")
	names, err := p.group.Transport.List(ctx, dir)
	if err != nil {
		return false
	}
	var highest int64
	for _, name := range names {
		if number, err := strconv.ParseInt(name, 10, 64); err == nil {
			highest = max(highest, number)
		}
	}
	if p.heard.Swap(highest) < highest {
		return true
	}
	if isMoving && p.group.Transport.Publish(ctx, path.Join(dir, strconv.FormatInt(highest+1, 10)), struct{}{}) == nil {
		p.heard.Store(highest + 1)
	}
	return false
}
