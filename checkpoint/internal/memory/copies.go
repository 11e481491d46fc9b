package memory

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/ckpt/ckpt/checkpoint/internal/collective"
	"github.com/ckpt/ckpt/checkpoint/internal/format"
	"github.com/ckpt/ckpt/checkpoint/internal/peer"
	"github.com/ckpt/ckpt/checkpoint/internal/slots"
	"github.com/ckpt/ckpt/internal/wait"
)

// With links, a save goes on in the background: to the holders of its copies, and then through a round in which
// the ranks find the newest save that all of them have. No rank begins another save before it has heard the
// answer, so that save is whole, with its copies, while the other slots are being overwritten.

const copyOp = "copy"

// copyArgs go with a body that is the share's files, in the order of its receipt.
type copyArgs struct {
	Record *slots.Record `json:"record"`
	Keep   slots.ID      `json:"keep"`
}

// sendCopies only warns of a failure. The save counts without its copies, or one bad host would end the saves of all.
func (m *Memory) sendCopies(ctx context.Context, slot slots.Slot, record *slots.Record, keep slots.ID) {
	holders := m.hosts.holders(record.Rank, m.options.Copies)
	failures := make([]error, len(holders))
	var sending sync.WaitGroup
	for i, holder := range holders {
		sending.Go(func() { failures[i] = m.sendCopy(ctx, holder, slot, copyArgs{record, keep}) })
	}
	sending.Wait()
	if ctx.Err() == nil {
		m.noteTrouble("a save to memory could not be copied to another host, so it would be lost with this one", errors.Join(failures...))
	}
}

func (m *Memory) sendCopy(ctx context.Context, holder int, slot slots.Slot, args copyArgs) error {
	encoded, err := json.Marshal(args)
	if err != nil {
		return err
	}
	body := &shareReader{ctx: ctx, slot: slot, left: args.Record.Receipt.Objects()}
	defer body.closeFile()
	_, err = peer.Ask(ctx, m.link, holder, peer.Request{Op: copyOp, Args: encoded, Body: body})
	if refusal, ok := errors.AsType[peer.Refusal](err); ok {
		if detail, isFull := strings.CutPrefix(string(refusal), slots.ErrNoRoom.Error()); isFull {
			return fmt.Errorf("%w on rank %d's host%s", slots.ErrNoRoom, holder, detail)
		}
	}
	return err
}

// A shareReader reads a slot's files one after another.
type shareReader struct {
	ctx  context.Context
	slot slots.Slot
	left []*format.File
	file io.ReadCloser
}

func (r *shareReader) Read(p []byte) (n int, err error) {
	if len(r.left) == 0 {
		return 0, io.EOF
	}
	if r.file == nil {
		r.file, err = r.slot.Open(r.ctx, r.left[0].Path, 0, r.left[0].Size)
		if err != nil {
			return 0, err
		}
	}
	n, err = r.file.Read(p)
	if errors.Is(err, io.EOF) {
		r.closeFile()
		r.left, err = r.left[1:], nil
	}
	return n, err
}

func (r *shareReader) closeFile() {
	if r.file != nil {
		_ = r.file.Close()
		r.file = nil
	}
}

// receiveCopy stores the bytes as they come. The receipt's checksums were made at the source, and a load checks them.
func (m *Memory) receiveCopy(ctx context.Context, request peer.Request) error {
	var args copyArgs
	if err := json.Unmarshal(request.Args, &args); err != nil {
		return err
	}
	receipt := args.Record.Receipt
	if err := m.folder.Reserve(args.Record.Rank, receipt.Summarize().StoredBytes); err != nil {
		return err
	}
	_, err := m.folder.Fill(ctx, args.Record, args.Keep, func(slot slots.Slot) error {
		for _, object := range receipt.Objects() {
			err := slot.Create(ctx, object.Path, object.Size, func(w io.Writer) error { return copyExactly(w, request.Body, object.Size) })
			if err != nil {
				return err
			}
		}
		return nil
	})
	return err
}

// copyExactly goes by pieces that stay in the processor's cache.
func copyExactly(w io.Writer, r io.Reader, size int64) error {
	piece := make([]byte, max(1, min(size, 256<<10)))
	n, err := io.CopyBuffer(struct{ io.Writer }{w}, io.LimitReader(r, size), piece)
	if err == nil && n < size {
		return io.ErrUnexpectedEOF
	}
	return err
}

// holdings are a rank's report in a round.
type holdings struct {
	Holds [2]slots.ID `json:"holds"`
	Calls int64       `json:"calls"`
}

type confirmation struct {
	// Keep is zero if the ranks have no save in common.
	Keep     slots.ID `json:"keep"`
	ResumeAt int64    `json:"resume_at"`
}

// confirm returns once a round has had an answer.
func (m *Memory) confirm(ctx context.Context) {
	for isRetry := false; ; isRetry = true {
		wait.Yield(ctx, "")
		if ctx.Err() != nil {
			return
		}
		err := m.holdRound(ctx, isRetry)
		if ctx.Err() != nil {
			return
		}
		m.noteTrouble("saves to memory are skipped until the ranks can reach each other", err)
		if err == nil {
			return
		}
		_ = wait.Sleep(ctx, time.Second)
	}
}

func (m *Memory) holdRound(ctx context.Context, isRetry bool) (err error) {
	var op *collective.Operation
	if isRetry {
		op, err = m.lane.BeginWithOthers(ctx)
	} else {
		op = m.lane.Begin()
	}
	if err != nil {
		return err
	}
	mine := holdings{Holds: m.folder.Holds(m.writer.Group.Rank)}
	m.update(func() { mine.Calls = m.calls })
	agreed, err := collective.Decide(ctx, op, mine, nil, m.findCommon)
	if err == nil {
		m.update(func() {
			m.resumeAt = agreed.ResumeAt
			if agreed.Keep != (slots.ID{}) {
				m.keep = agreed.Keep
			}
		})
	}
	return err
}

// findCommon runs on rank 0. Ranks that hear an answer on different sides of a step take different saves next.
// If that goes on, they are told to wait for a save that is far enough ahead for all to have heard.
func (m *Memory) findCommon(reports []holdings) (agreed confirmation, _ error) {
	var newest slots.ID
	var calls int64
	for _, report := range reports {
		newest, calls = slices.MaxFunc(append(report.Holds[:], newest), slots.ID.Compare), max(calls, report.Calls)
	}
	for _, id := range reports[0].Holds {
		isLacked := slices.ContainsFunc(reports, func(report holdings) bool { return !slices.Contains(report.Holds[:], id) })
		if !isLacked && id.Compare(agreed.Keep) > 0 {
			agreed.Keep = id
		}
	}
	m.wastedRounds++
	if agreed.Keep == newest {
		m.wastedRounds = 0
	}
	if m.wastedRounds > 1 {
		agreed.ResumeAt = calls + 1<<min(m.wastedRounds-1, 10)
	}
	return agreed, nil
}
