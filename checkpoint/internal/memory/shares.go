package memory

import (
	"context"
	"encoding/json"
	"errors"
	"io"
	"slices"
	"sync"

	"github.com/ckpt/ckpt/checkpoint/internal/format"
	"github.com/ckpt/ckpt/checkpoint/internal/peer"
	"github.com/ckpt/ckpt/fs"
)

const readOp = "read"

type readArgs struct {
	Slot           string
	Path           []byte // which need not be UTF-8
	Offset, Length int64
}

// shares are the files of one save as one folder, whichever hosts hold them. They can only be opened and described.
//
// Whatever keeps a read from a share counts as damage, since the job can always turn to the store.
type shares struct {
	fs.FS
	memory    *Memory
	candidate candidate
	files     map[string]sharedFile // by stored path

	mu sync.Mutex
	// unreached are the hosts that have failed a call, and fetched the ranks whose shares have come over a link.
	unreached, fetched map[int]bool
}

type sharedFile struct {
	rank int
	size int64
}

func (m *Memory) openShares(c candidate) *shares {
	s := &shares{memory: m, candidate: c, files: map[string]sharedFile{}, unreached: map[int]bool{}, fetched: map[int]bool{}}
	for _, share := range c.Manifest.Shares {
		for _, object := range share.Objects() {
			s.files[object.Path] = sharedFile{share.Rank, object.Size}
		}
	}
	return s
}

func (s *shares) String() string { return s.memory.options.Dir }

// source is "peer" if this rank's own share has come from another host. After resharding any share counts.
func (s *shares) source() string {
	s.mu.Lock()
	defer s.mu.Unlock()
	group := s.memory.writer.Group
	if s.fetched[group.Rank] || len(s.fetched) > 0 && s.candidate.Manifest.WorldSize != group.WorldSize {
		return "peer"
	}
	return "memory"
}

func (s *shares) Stat(_ context.Context, name string) (fs.Entry, error) {
	file, isKnown := s.files[name]
	if !isKnown {
		return fs.Entry{}, fs.ErrNotExist
	}
	return fs.Entry{Name: name, Size: file.size}, nil
}

func (s *shares) Open(ctx context.Context, name string, offset, length int64) (io.ReadCloser, error) {
	m, rank := s.memory, s.files[name].rank
	me, locations := m.writer.Group.Rank, s.candidate.Locations[rank]
	failure := errors.New("its hosts do not answer")
	if i := slices.IndexFunc(locations, func(l location) bool { return l.Host == m.hosts.ofRank[me] }); i >= 0 {
		r, err := m.folder.Slot(locations[i].Slot).Open(ctx, name, offset, length)
		if err == nil {
			return r, nil
		}
		failure = err
	}
	for turn := range locations {
		from := locations[(me+turn)%len(locations)] // so that all copies share the work
		if from.Host == m.hosts.ofRank[me] || m.link == nil || s.isUnreached(from.Host) {
			continue
		}
		args, _ := json.Marshal(readArgs{from.Slot, []byte(name), offset, length}) // cannot fail
		r, err := m.link.Call(ctx, m.hosts.pick(from.Host, me), peer.Request{Op: readOp, Args: args})
		s.noteCall(ctx, from.Host, rank, err)
		if err == nil {
			return &fetch{ReadCloser: r, ctx: ctx, shares: s, host: from.Host, rank: rank}, nil
		}
		failure = err
	}
	return nil, asDamage(ctx, failure)
}

func asDamage(ctx context.Context, err error) error {
	if ctx.Err() != nil {
		return context.Cause(ctx)
	}
	return format.Corruptf("%v", err)
}

func (s *shares) isUnreached(host int) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.unreached[host]
}

func (s *shares) noteCall(ctx context.Context, host, rank int, err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if err == nil {
		s.fetched[rank] = true
	} else if ctx.Err() == nil && !errors.As(err, new(peer.Refusal)) {
		s.unreached[host] = true
	}
}

// A fetch is a range on its way from another host.
type fetch struct {
	io.ReadCloser
	ctx        context.Context
	shares     *shares
	host, rank int
}

func (f *fetch) Read(p []byte) (int, error) {
	n, err := f.ReadCloser.Read(p)
	if err == nil || errors.Is(err, io.EOF) {
		return n, err
	}
	f.shares.noteCall(f.ctx, f.host, f.rank, err)
	return n, asDamage(f.ctx, err)
}

func (m *Memory) serveRead(ctx context.Context, request peer.Request) (io.ReadCloser, error) {
	var args readArgs
	if err := json.Unmarshal(request.Args, &args); err != nil {
		return nil, err
	}
	if err := fs.CheckName(args.Slot); err != nil {
		return nil, err
	}
	return m.folder.Slot(args.Slot).Open(ctx, string(args.Path), args.Offset, args.Length)
}
