package agent

import (
	"context"
	"strconv"

	"github.com/ckpt/ckpt/cmd/ckpt/internal/target"
	"github.com/ckpt/ckpt/ps/client"
	"github.com/ckpt/ckpt/trainstatus"
)

// The requests of a parameter server's trainer, each with the fields that it reads. Those
// from opPSTrack to opPSFinish may become conversations about its own state.
const (
	opPSDial = "ps.dial" // PS.Job, Rank, Timeout

	opPSTrack   = "ps.track" // PS.Stateful
	opPSLoad    = "ps.load"  // Selector, which is a number or empty
	opPSRejoin  = "ps.rejoin"
	opPSEndStep = "ps.end_step" // Status
	opPSReport  = "ps.report"   // Status
	opPSSave    = "ps.save"     // Status, Background
	opPSFinish  = "ps.finish"   // Status

	opPSWait    = "ps.wait"
	opPSBarrier = "ps.barrier"

	opPSTable  = "ps.table"   // PS.Table, PS.Dense
	opPSPull   = "ps.pull"    // The same, and PS.Keys. The memory holds the keys, and then the values
	opPSPush   = "ps.push"    // Like a pull
	opPSEndDay = "ps.end_day" // PS.Table, PS.Date
	opPSExport = "ps.export"  // PS.Tables, PS.Delta
)

type psRequest struct {
	Job      target.Job `json:"job"`
	Stateful bool       `json:"stateful"`
	Table    string     `json:"table"`
	Dense    bool       `json:"dense"`
	Keys     int        `json:"keys"`
	Date     string     `json:"date"`
	Tables   []string   `json:"tables"`
	Delta    bool       `json:"delta"`
}

// A psTrainer makes one trainer's calls to the parameter servers.
type psTrainer struct {
	*agent
	client *client.Client
	// life ends with the trainer, so that no call of a dead one disturbs its successor.
	life   context.Context
	saving *client.Pending
	state  stateTalk
}

// A resumed is a client.Checkpoint in a reply.
type resumed struct {
	Number int64              `json:"number"`
	Status trainstatus.Status `json:"status"`
}

func (a *agent) dialServers(ctx context.Context, r *request) (reply, error) {
	if a.store.FS != nil {
		return reply{}, usagef("a root is open already")
	}
	ctx, cancel := context.WithCancelCause(ctx)
	go func() {
		<-a.link.ended
		cancel(errTrainerGone)
	}()
	c, err := r.PS.Job.Dial(ctx, r.Rank, r.Timeout.duration())
	if err != nil {
		return reply{}, err
	}
	a.closers = append(a.closers, c.Close)
	a.ps = &psTrainer{agent: a, client: c, life: ctx}
	return reply{}, nil
}

func (p *psTrainer) dispatch(r *request) (reply, error) {
	switch r.Op {
	case opMemory:
		return p.lendMemory(p.life, r.Size)
	case opPSTable, opPSPull, opPSPush:
		if r.PS.Dense {
			return p.callDense(r)
		}
		return p.callSparse(r)
	case opPSEndDay:
		return p.callSparse(r)
	case opPSExport:
		return p.export(r)
	case opPSBarrier:
		return reply{}, p.client.Barrier(p.life)
	case opPSWait:
		return reply{}, p.waitForSave()
	}
	defer p.state.begin(p.agent, r)()
	switch r.Op {
	case opPSTrack:
		return reply{}, p.client.Track(p.life, p.state.parts(r.PS.Stateful)...)
	case opPSLoad, opPSRejoin:
		return p.resume(r)
	case opPSEndStep:
		return reply{}, p.client.EndStep(p.life, r.Status)
	case opPSReport:
		return reply{}, p.client.Report(p.life, r.Status)
	case opPSSave:
		return p.saveJob(r)
	case opPSFinish:
		return reply{}, p.client.Finish(p.life, r.Status)
	}
	return reply{}, usagef("unexpected request %q", r.Op)
}

func (p *psTrainer) resume(r *request) (reply, error) {
	p.saving = nil // its session is over, and the load shows whether it was committed
	var last client.Checkpoint
	number, err := strconv.ParseInt(r.Selector, 10, 64)
	switch {
	case r.Op == opPSRejoin:
		last, err = p.client.Rejoin(p.life)
	case r.Selector == "":
		last, err = p.client.Load(p.life)
	case err == nil:
		last, err = p.client.LoadNumber(p.life, number)
	default:
		err = usagef("%q is not a checkpoint's number", r.Selector)
	}
	return reply{Checkpoint: resumed{last.Number, last.Status}}, err
}

func (p *psTrainer) saveJob(r *request) (result reply, err error) {
	if err := p.waitForSave(); err != nil {
		return reply{}, err
	}
	if r.Background {
		p.saving, err = p.client.SaveAsync(p.life, r.Status)
	} else {
		result.Number, err = p.client.Save(p.life, r.Status)
	}
	return result, err
}

func (p *psTrainer) waitForSave() error {
	saving := p.saving
	if saving == nil {
		return nil
	}
	p.saving = nil
	return saving.Wait(p.life)
}
