package collective

import (
	"context"
	"errors"

	"github.com/ckpt/ckpt/fs"
	"github.com/ckpt/ckpt/internal/storehint"
)

// A Transport carries the ranks' messages, which are values that encode as JSON. Names are
// slash-separated, and a message's name can also be a folder of further messages.
//
// Trouble in reaching the other ranks is an error that [fs.IsTransient] recognises.
type Transport interface {
	// Publish makes a message appear whole, for one of any number of rivals. The others get
	// atomicfs.ErrTaken. After any other error the message may or may not have appeared.
	Publish(ctx context.Context, name string, message any) error
	// Read decodes a message, or returns fs.ErrNotExist.
	Read(ctx context.Context, name string, message any) error
	// MayExist is asked before a name is used that may be yet to appear. A Transport on which
	// an early look does no harm can always say true.
	MayExist(ctx context.Context, name string) (bool, error)
	// List returns the names in a folder, without the folder's. A missing folder has none.
	List(ctx context.Context, folder string) ([]string, error)
	// Remove deletes a folder, and all that is below it.
	Remove(ctx context.Context, folder string) error
}

// linked returns the Group with the Transport that its rounds use now.
func (g Group) linked() Group {
	if g.links != nil && g.links.Load() != nil {
		g.Transport = g.links.Load()
	}
	return g
}

// pollMessage reads a message that may be yet to come.
func (g Group) pollMessage(ctx context.Context, name string, message any) (found bool, err error) {
	if mayExist, err := g.Transport.MayExist(ctx, name); !mayExist {
		return false, err
	}
	err = g.Transport.Read(storehint.WithPoll(ctx), name, message)
	if errors.Is(err, fs.ErrNotExist) {
		return false, nil
	}
	return err == nil, err
}
