// Package memory saves to the memory of a job's hosts, and finds there what a restart can go on from.
// docs/protocol.md gives the rules.
//
// A save to memory takes no number and makes no call to the store. The root stays the judge all the same:
// a save counts only if the root's note allows it (note.go) and it follows the root's last commit (choose.go).
package memory

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"slices"
	"sync"
	"time"

	"github.com/ckpt/ckpt/checkpoint/internal/collective"
	"github.com/ckpt/ckpt/checkpoint/internal/commit"
	"github.com/ckpt/ckpt/checkpoint/internal/peer"
	"github.com/ckpt/ckpt/checkpoint/internal/slots"
	"github.com/ckpt/ckpt/fs"
	"github.com/ckpt/ckpt/internal/wait"
)

// Options are checkpoint's MemoryDir, MemoryCopies and MemoryAddress.
type Options struct {
	Dir     string
	Copies  int
	Address string
	// Listen and Wrap, if set, replace the network and come before the slots' disk.
	Listen func(ctx context.Context, address string) (peer.Endpoint, error)
	Wrap   func(fs.FS) fs.FS
}

// Names returns what all ranks must have in common, as tier.Names does.
func (o Options) Names() []string {
	if o.Dir == "" {
		return nil
	}
	return []string{fmt.Sprintf("saves to memory with %d copies", o.Copies)}
}

// Check runs before the root is opened.
func (o Options) Check() error {
	switch {
	case o.Copies < 0:
		return errors.New("the number of copies in memory must not be negative")
	case o.Dir == "" && o.Copies > 0:
		return errors.New("copies in memory need a folder in memory, such as /dev/shm/ckpt")
	case o.Dir == "":
		return nil
	}
	_, err := slots.MakePrivate(o.Dir)
	return err
}

// A Memory is one rank's side. All ranks make the same calls, one at a time. Status may be called at any time.
// A nil Memory has nothing to settle, skip, forget or close.
type Memory struct {
	options Options
	writer  *commit.Writer
	logger  *slog.Logger
	folder  *slots.Folder
	hosts   hosts
	// link is nil unless there are copies and other ranks. lane then carries the rounds that confirm saves.
	link peer.Endpoint
	hub  collective.Hub
	lane *collective.Lane
	// Work in the background ends with this context.
	background context.Context
	// note is this writer's, and head is as in slots.Place.
	note note
	head int64
	// supersededBy is the lowest number whose commit leaves nothing of worth in memory.
	supersededBy int64

	// last is the last save that was begun, or nil.
	last *flight
	// wastedRounds is how many rounds in a row have confirmed nothing. Only rank 0 knows.
	wastedRounds int

	mu sync.Mutex
	// keep is the newest save that all ranks are known to have. The next save leaves its slot alone.
	keep slots.ID
	// calls counts the saves, skipped ones included. Those before resumeAt are skipped.
	calls, resumeAt int64
	status          Status
	// noRoom is the first lack of room, which the next save returns.
	noRoom error
	// troubles are those that have been warned of, and have not ended since.
	troubles map[string]bool
}

// An arrival is a rank's report when it opens.
type arrival struct {
	Host string       `json:"host"`
	Card peer.Card    `json:"card,omitzero"`
	Held []slots.Held `json:"held,omitempty"`
}

// An opening is rank 0's answer.
type opening struct {
	Hosts []int       `json:"hosts"`
	Cards []peer.Card `json:"cards,omitempty"`
	Note  note        `json:"note"`
	Head  int64       `json:"head"`
	Lost  string      `json:"lost,omitempty"`
}

// Open runs once the cache has recovered its saves. root is the root's full name. It describes the saves that are lost.
func Open(ctx, background context.Context, options Options, w *commit.Writer, root string) (_ *Memory, lost []string, err error) {
	m := &Memory{options: options, writer: w, logger: w.Group.Logger, background: background, troubles: map[string]bool{}}
	defer func() {
		if err != nil {
			m.release()
		}
	}()
	mine, err := m.arrive(ctx, root)
	agreed, err := collective.Decide(ctx, w.BeginCall(), mine, err, func(arrivals []arrival) (opening, error) { return m.takeOver(ctx, arrivals) })
	if err != nil {
		return nil, nil, err
	}
	m.hosts, m.note, m.head = newHosts(agreed.Hosts), agreed.Note, agreed.Head
	if m.link != nil {
		m.link.Admit(agreed.Cards, m.serve)
		m.lane = w.Group.NewLinkedLane("memory", m.link, &m.hub)
		w.Group.UseLinks(m.link, &m.hub)
	}
	if others := len(m.hosts.ranks) - 1; others < options.Copies && w.Group.Rank == 0 {
		m.logger.Warn("there are too few hosts for the copies in memory", "copies_wanted", options.Copies, "other_hosts", others)
	}
	if len(m.note.Inherited) > 0 {
		m.keep, m.supersededBy = m.note.Inherited[0], w.Next()
	}
	_ = m.folder.RemoveEarlier(ctx, m.note.Inherited...) // or the first save does
	if len(m.note.Inherited) > 0 && !m.canReachAll() {
		whyNot, err := m.upload(ctx)
		if err != nil {
			return nil, nil, err
		}
		if whyNot != nil {
			agreed.Lost = whyNot.Error()
		}
	}
	if agreed.Lost != "" {
		lost = []string{lossPrefix + agreed.Lost}
	}
	return m, lost, nil
}

const lossPrefix = "cannot go on from the saves to memory: "

func (m *Memory) arrive(ctx context.Context, root string) (mine arrival, err error) {
	w := m.writer
	m.folder, err = slots.Open(slots.Options{Dir: m.options.Dir, Root: root, Identity: w.Ledger.Tree.Identity, Opened: w.Owner.Opened, Wrap: m.options.Wrap})
	if err != nil {
		return mine, err
	}
	if m.options.Copies > 0 && w.Group.WorldSize > 1 {
		listen := m.options.Listen
		if listen == nil {
			listen = peer.Listen
		}
		m.link, err = listen(ctx, m.options.Address)
		if err != nil {
			return mine, err
		}
		mine.Card = m.link.Card()
	}
	mine.Host = m.folder.Host
	mine.Held, err = m.folder.List(ctx)
	// The ranks of a host all report the same, so they leave out what only a load needs.
	for _, held := range mine.Held {
		for i := range held.Receipt.Shares {
			share := &held.Receipt.Shares[i]
			share.Files, share.Meta = nil, nil
		}
	}
	return mine, err
}

// takeOver runs on rank 0. Of all that earlier writers have saved to memory, only what it finds now counts from now on.
func (m *Memory) takeOver(ctx context.Context, arrivals []arrival) (agreed opening, _ error) {
	root, owner := m.writer.Ledger, m.writer.Owner
	var words []string
	var held [][]slots.Held
	for _, a := range arrivals {
		words, held = append(words, a.Host), append(held, a.Held)
		if m.link != nil {
			agreed.Cards = append(agreed.Cards, a.Card)
		}
	}
	agreed.Hosts = numberHosts(words)
	earlier, err := listNotes(ctx, root, owner)
	if err != nil {
		return agreed, err
	}
	last, err := readLastNote(ctx, root, earlier)
	if err != nil {
		return agreed, err
	}
	head, err := root.Slots.ReadHead(ctx, nil)
	if err != nil {
		return agreed, err
	}
	saves := slices.DeleteFunc(collect(byHost(agreed.Hosts, held)), func(f *found) bool { return !last.allows(f.id) })
	candidates, whyNone := choose(saves, head)
	agreed.Note, agreed.Head, agreed.Lost = note{Writer: owner.Writer}, head.Number, whyNone
	for _, c := range candidates {
		agreed.Note.Inherited = append(agreed.Note.Inherited, c.ID)
	}
	if len(saves) == 0 && last.Writer != "" {
		agreed.Lost = "these hosts hold none of the last job's, if it made any"
	}
	return agreed, leaveNote(ctx, root, owner, agreed.Note, earlier)
}

// canReachAll reports whether every rank can read every host's slots.
func (m *Memory) canReachAll() bool { return m.link != nil || len(m.hosts.ranks) == 1 }

func (m *Memory) serve(ctx context.Context, request peer.Request) (io.ReadCloser, error) {
	switch request.Op {
	case collective.HubOp:
		return m.hub.Serve(ctx, request)
	case copyOp:
		return nil, m.receiveCopy(ctx, request)
	case readOp:
		return m.serveRead(ctx, request)
	}
	return nil, fmt.Errorf("unknown request %q", request.Op)
}

// Close waits so long for the copies of the last save, and then for the other ranks to have sent theirs.
const closeCopyTime, closeRoundTime = peer.Patience, 500 * time.Millisecond

// Close frees this host's slots if the store has a save that is as new, or if mustFree is set and this writer has saved to memory.
// Otherwise it leaves them for a restart: a writer that has only looked must not cost a killed job its steps.
func (m *Memory) Close(mustFree bool) {
	if m == nil {
		return
	}
	mustFree = (mustFree && m.last != nil || m.writer.Committed() >= m.supersededBy) && m.background.Err() == nil
	if mustFree {
		m.last.interruptAfter(0, 0)
	} else {
		m.last.interruptAfter(closeCopyTime, closeRoundTime)
	}
	if m.link != nil {
		m.link.Close() // so that no copy comes after the slots are freed
	}
	if mustFree {
		ctx, cancel := wait.Briefly(m.background)
		defer cancel()
		if err := m.folder.RemoveAll(ctx); err != nil {
			m.logger.Warn("could not free the saves to memory", "error", err)
		}
		if m.writer.Group.Rank == 0 {
			withdrawNote(ctx, m.writer.Ledger, m.writer.Owner)
		}
	}
	m.folder.Close()
}

func (m *Memory) release() {
	if m.link != nil {
		m.link.Close()
	}
	if m.folder != nil {
		m.folder.Close()
	}
}
