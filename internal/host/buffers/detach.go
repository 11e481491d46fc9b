package buffers

import (
	"context"
	"sync"

	"github.com/ckpt/ckpt/internal/host/wire"
	"github.com/ckpt/ckpt/internal/mem"
)

// Detach returns a private copy of the buffer, for a save that would hold the buffer for many steps. The copy is
// made in the background once fill, which may be nil, is done. Its own Fill says when that is. It lasts until free is called.
func (b *Buffer) Detach(fill *Fill) (_ *Buffer, free func(), _ error) {
	if err := mem.CheckRoom(b.Size()); err != nil {
		return nil, nil, err
	}
	data, err := mem.Map(len(b.data))
	if err != nil {
		return nil, nil, err
	}
	private := &Buffer{data: data}
	private.startFill()
	ctx, cancel := context.WithCancel(context.Background())
	source, release := b.data, b.Hold()
	var copying sync.WaitGroup
	copying.Go(func() {
		defer release()
		if fill != nil {
			if err := fill.WaitUntilDone(ctx); err != nil {
				private.Fill().note(wire.Filled{Failure: wire.NewFailure(err)})
				return
			}
		}
		mem.Copy([]mem.Move{{To: data, From: source}})
		private.Fill().note(wire.Filled{Done: true})
	})
	return private, func() {
		cancel()
		copying.Wait()
		mem.Unmap(data)
	}, nil
}
