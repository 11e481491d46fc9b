package blob

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"time"

	"github.com/ckpt/ckpt/fs"
	"github.com/ckpt/ckpt/internal/mem"
	"github.com/ckpt/ckpt/internal/storehint"
	"github.com/ckpt/ckpt/internal/wait"
)

const (
	// sharedParts is how many parts the uploads of an FS may hold between them. Each
	// has one more of its own, so that it never waits for another's write function.
	// A saver's eight Creates thus hold at most 18 parts, or 144 MiB.
	sharedParts = 10
	// stepAttempts is how often a part is sent before its file starts over.
	stepAttempts = 6

	// cleanupTime bounds the abort of a multipart upload. A cancelled Create waits for
	// only a second of that, and leaves the rest to the background.
	cleanupTime = 5 * time.Second
	// settleTime is how long a server that was silent gets to say what it did.
	settleTime = 2 * time.Second
)

// A destination is one new object, as the requests that make it. putWhole and
// complete publish it, and fail with ErrExist if the key is taken.
type destination interface {
	putWhole(ctx context.Context, body *io.SectionReader) error
	// begin starts a multipart upload, and reports whether the server takes only
	// parts of one size.
	begin(ctx context.Context) (equalParts bool, err error)
	// putPart is called concurrently. Numbers start at 1.
	putPart(ctx context.Context, number int, body *io.SectionReader) error
	complete(ctx context.Context, parts int) error
	abort(ctx context.Context) error
	// isOurs reports whether the key holds the object that this destination made.
	isOurs(ctx context.Context) bool
}

// An upload is one Create: a single request if the object fits in a part, else a
// multipart upload whose parts are sent while the next ones are being written.
type upload struct {
	to       destination
	sizeHint int64
	stable   mem.Set // what need not be copied

	ctx    context.Context // ends, with the error as its cause, when a part fails
	cancel context.CancelCauseFunc
	linger context.Context // ends a second after the caller's context

	own, shared slots
	filling     *part // nil between send and nextPart
	written     int64
	unfinished  bool  // a multipart upload has begun and is not complete
	equalSize   int64 // of all parts but the last, if the server demands that
	parts       int
	senders     sync.WaitGroup
	partsSent   atomic.Int64
}

// An uploader is what the uploads of one FS share.
type uploader struct {
	shared slots
	// hasBroken is set once a large upload has failed in a way that may pass. Requests are
	// then kept short, since a long one might never end.
	hasBroken atomic.Bool
}

func newUploader() *uploader { return &uploader{shared: make(slots, sharedParts)} }

// putInParts publishes what write produces.
func (s *uploader) putInParts(ctx context.Context, to destination, sizeHint int64, write func(io.Writer) error) error {
	u := &upload{to: to, sizeHint: sizeHint, own: make(slots, 1), shared: s.shared}
	if !s.hasBroken.Load() {
		u.stable = storehint.Stable(ctx)
	}
	err := u.run(ctx, write)
	if fs.IsTransient(err) && u.written > usualPartSize {
		s.hasBroken.Store(true)
	}
	return err
}

func (u *upload) run(ctx context.Context, write func(io.Writer) error) error {
	ctx, stop := wait.WithLinger(ctx)
	defer stop()
	u.linger = wait.Linger(ctx)
	u.ctx, u.cancel = context.WithCancelCause(ctx)
	defer u.cleanUp()
	if err := u.nextPart(); err != nil {
		return err
	}
	if err := write(u); err != nil {
		return err
	}
	if u.parts == 0 {
		return settle(u.ctx, u.to.putWhole(u.ctx, u.filling.reader()), u.to.isOurs)
	}
	if err := u.send(); err != nil {
		return err
	}
	u.senders.Wait()
	if err := context.Cause(u.ctx); err != nil {
		return err
	}
	err := u.retryStep(u.ctx, func() error { return u.to.complete(u.ctx, u.parts) })
	u.unfinished = err != nil
	return settle(u.ctx, err, u.to.isOurs)
}

func (u *upload) Write(p []byte) (written int, err error) {
	isStable := len(p) >= minStable && u.stable.Holds(p)
	for written < len(p) && err == nil {
		if err := context.Cause(u.ctx); err != nil {
			return written, err
		}
		if u.filling.room(isStable) == 0 {
			if err := u.send(); err != nil {
				return written, err
			}
			if err := u.nextPart(); err != nil {
				return written, err
			}
		}
		var n int
		n, err = u.filling.fill(p[written:], isStable)
		written += n
		u.written += int64(n)
	}
	return written, err
}

func (u *upload) nextPart() (err error) {
	least, most := u.nextPartSize()
	u.filling, err = newPart(u.ctx, least, most, u.own, u.shared)
	return err
}

func (u *upload) nextPartSize() (least, most int64) {
	if u.equalSize > 0 {
		return u.equalSize, u.equalSize
	}
	least = partSize(u.sizeHint, u.written)
	return least, max(least, stablePartSize)
}

// send starts sending the part that was being filled.
func (u *upload) send() error {
	if u.parts == maxParts {
		return storeError{text: fmt.Sprintf("the object outgrew %d parts after %d bytes; its size hint was %d", maxParts, u.written, u.sizeHint)}
	}
	if u.parts == 0 {
		// Only the reply says what to abort, so a cancelled caller still waits for it.
		equalParts, err := u.to.begin(u.linger)
		if err != nil {
			return err
		}
		u.unfinished = true
		if equalParts {
			u.equalSize = u.filling.size
		}
	}
	u.parts++
	p, number := u.filling, u.parts
	u.filling = nil
	u.senders.Go(func() {
		defer p.free()
		err := u.retryStep(u.ctx, func() error { return u.to.putPart(u.ctx, number, p.reader()) })
		if err != nil {
			u.cancel(err)
			return
		}
		u.partsSent.Add(1)
	})
	return nil
}

// retryStep repeats one step of a multipart upload for a few seconds. fs.Retry
// could only start over, and a large upload would never outlast a busy server.
//
// Each silence takes a whole timeout, so a step that met one is repeated only if
// other parts have got through meanwhile.
func (u *upload) retryStep(ctx context.Context, step func() error) error {
	for attempt := 1; ; attempt++ {
		sentBefore := u.partsSent.Load()
		err := step()
		failure, _ := errors.AsType[storeError](err)
		isHopeless := failure.uploadGone || failure.silent && u.partsSent.Load() == sentBefore
		if !fs.IsTransient(err) || isHopeless || attempt == stepAttempts {
			return err
		}
		select {
		case <-ctx.Done():
			return err
		case <-time.After(rand.N(100 * time.Millisecond << attempt)):
		}
	}
}

// settle finds out what a failed attempt to publish did. If a reply is lost, or a
// gateway repeats the request, the winner is told that it failed or even lost.
func settle(ctx context.Context, err error, isOurs func(context.Context) bool) error {
	if !errors.Is(err, fs.ErrExist) && !fs.IsTransient(err) {
		return err
	}
	if failure, _ := errors.AsType[storeError](err); failure.silent { // do not wait it out a second time
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, settleTime)
		defer cancel()
	}
	if isOurs(ctx) {
		return nil
	}
	return err
}

// cleanUp frees the buffers, and aborts a multipart upload that did not complete,
// whose parts would otherwise be stored and billed unseen.
func (u *upload) cleanUp() {
	u.cancel(nil)
	u.senders.Wait()
	if u.filling != nil {
		u.filling.free()
	}
	if !u.unfinished {
		return
	}
	aborted := make(chan struct{})
	go func() {
		defer close(aborted)
		ctx, cancel := context.WithTimeout(context.WithoutCancel(u.ctx), cleanupTime)
		defer cancel()
		// If this fails too, a later prune tries again, as after a crash.
		_ = u.retryStep(ctx, func() error { return u.to.abort(ctx) })
	}()
	_ = wait.For(u.linger, aborted)
}
