package main

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"log/slog"

	"github.com/ckpt/ckpt/examples/internal/criteo"
	"github.com/ckpt/ckpt/gpu"
	"github.com/ckpt/ckpt/ps/client"
	"github.com/ckpt/ckpt/role"
	"github.com/ckpt/ckpt/trainstatus"
)

// batchSize is the examples in one step, over all trainers.
const batchSize = 64

// A place is a trainer's part in the job. Each lane takes its own slice of every
// batch. A lane is one trainer, or a pipeline of two stages.
type place struct {
	rank        int
	lane, lanes int
	embeds      bool // looks up and trains embeddings
	dense       bool // runs and trains the network
}

func placeOf(me role.Role) (place, error) {
	switch stages := len(me.HeterTrainers); {
	case len(me.Servers) == 0 || me.Kind == role.Coordinator:
		return place{}, errors.New("a job of several processes needs PADDLE_PSERVERS_IP_PORT_LIST, and no coordinator")
	case me.Pipeline.Device != "" && me.Pipeline.Device != "cpu":
		return place{}, fmt.Errorf("HETER_DEVICE_TYPE asks for %s, but the dense stage runs only on the CPU: set it to cpu", me.Pipeline.Device)
	case stages == 0:
		return place{rank: me.Rank, lane: me.Rank, lanes: me.WorldSize, embeds: true, dense: true}, nil
	case me.Pipeline.Stages != 2 || me.WorldSize != 2*stages:
		return place{}, errors.New("the pipeline needs two stages, with as many trainers in each")
	default:
		return place{rank: me.Rank, lane: me.Rank % stages, lanes: stages, embeds: me.Kind == role.Trainer, dense: me.Kind == role.HeterTrainer}, nil
	}
}

// A trainer is one attempt at the job, from a checkpoint to the end or the next failure.
type trainer struct {
	*job
	place
	client     *client.Client
	embeddings embeddings
	weights    *client.Dense
	flat       []float32 // this step's weights
}

// work trains until the job is done. When any process restarts, all go back to the
// last checkpoint together.
func (j *job) work(ctx context.Context, servers []string, p place) error {
	c, err := client.Dial(ctx, servers, client.Options{Trainer: p.rank})
	if err != nil {
		return err
	}
	defer c.Close()
	for {
		t := &trainer{job: j, place: p, client: c, flat: make([]float32, j.network.size())}
		err := t.attempt(ctx)
		if !errors.Is(err, client.ErrInterrupted) && !errors.Is(err, gpu.ErrWorkerLost) && !errors.Is(err, gpu.ErrWorkerFailed) {
			return err
		}
		slog.Warn("rolling back", "trainer", p.rank, "reason", err)
	}
}

func (t *trainer) attempt(ctx context.Context) (err error) {
	t.weights, err = t.client.Dense(weightTable)
	if err != nil {
		return err
	}
	if err := t.openEmbeddings(); err != nil {
		return err
	}
	defer t.embeddings.close()
	train := t.trainOnRows
	if t.slotFiles != nil {
		train = t.trainOnFeed
	}
	resumed, number, err := train(ctx)
	if err != nil {
		return err
	}

	// The others stay until the report is out: a restarted trainer 0 would need them.
	if t.rank != 0 {
		return t.client.Barrier(ctx)
	}
	if err := t.report(ctx, number, resumed.Status.Step); err != nil {
		return err
	}
	if err := t.client.Barrier(ctx); err != nil {
		return err
	}
	return t.client.Stop(ctx)
}

// load takes the job to its last checkpoint, and then links the caches.
func (t *trainer) load(ctx context.Context) (client.Checkpoint, error) {
	resumed, err := t.client.Load(ctx)
	if err == nil && t.embeddings.group != nil {
		t.embeddings.group.Mesh, err = t.joinGroup(ctx)
	}
	return resumed, err
}

// trainOnRows returns where it resumed, and the last checkpoint's number.
func (t *trainer) trainOnRows(ctx context.Context) (resumed client.Checkpoint, number int64, err error) {
	resumed, err = t.load(ctx)
	number = resumed.Number
	for from := resumed.Status.Step; err == nil && from < t.steps(); from = t.passEnd(from) {
		err = t.pass(ctx, from, t.passEnd(from))
		if err == nil {
			number, err = t.client.Save(ctx, t.statusAt(t.passEnd(from)))
		}
	}
	return resumed, number, err
}

// pass runs the steps between two checkpoints.
func (t *trainer) pass(ctx context.Context, from, to int64) error {
	if t.cache != "" {
		return t.cachedPass(ctx, from, to)
	}
	for step := from; step < to; step++ {
		if err := t.step(ctx, t.batch(step)); err != nil {
			return err
		}
		if err := t.client.EndStep(ctx, t.statusAt(step+1)); err != nil {
			return err
		}
	}
	return nil
}

// cachedPass keeps the embeddings in the cache throughout. The servers lack them
// until it ends, so its steps are plain barriers, which no save can stop at.
func (t *trainer) cachedPass(ctx context.Context, from, to int64) error {
	if t.embeds {
		var keys [][]uint64
		for step := from; step < to; step++ {
			keys = append(keys, keysOf(t.batch(step)))
		}
		if err := t.embeddings.beginPass(ctx, keys); err != nil {
			return err
		}
	}
	for step := from; step < to; step++ {
		if err := t.step(ctx, t.batch(step)); err != nil {
			return err
		}
		if err := t.client.Barrier(ctx); err != nil {
			return err
		}
	}
	if !t.embeds {
		return nil
	}
	return t.embeddings.cache.EndPass(ctx)
}

// step pushes one batch's gradients. The servers apply them at the next barrier.
func (t *trainer) step(ctx context.Context, batch []criteo.Example) error {
	if len(batch) == 0 {
		return t.embeddings.sitOut()
	}
	if !t.embeds {
		return t.stepAsSecondStage(ctx, batch)
	}
	input, err := t.embeddings.lookUp(ctx, batch)
	if err != nil {
		return err
	}
	learn := t.trainNetwork
	if !t.dense {
		learn = t.askSecondStage
	}
	inputGrad, err := learn(ctx, input, batch)
	if err != nil {
		return err
	}
	return t.embeddings.push(ctx, batch, inputGrad)
}

// trainNetwork pushes the gradient of the weights, and returns that of the input.
func (t *trainer) trainNetwork(ctx context.Context, input matrix, batch []criteo.Example) (matrix, error) {
	if err := t.weights.Pull(ctx, t.flat); err != nil {
		return matrix{}, err
	}
	weightGrad, inputGrad := t.network.backward(t.flat, input, batch)
	_, err := t.weights.PushAsync(ctx, weightGrad) // the barrier waits for it
	return inputGrad, err
}

func (t *trainer) askSecondStage(ctx context.Context, input matrix, batch []criteo.Example) (matrix, error) {
	second := t.rank + t.lanes
	if err := t.send(ctx, second, input); err != nil {
		return matrix{}, err
	}
	return t.receive(ctx, second, len(batch))
}

func (t *trainer) stepAsSecondStage(ctx context.Context, batch []criteo.Example) error {
	first := t.rank - t.lanes
	input, err := t.receive(ctx, first, len(batch))
	if err != nil {
		return err
	}
	inputGrad, err := t.trainNetwork(ctx, input, batch)
	if err != nil {
		return err
	}
	return t.send(ctx, first, inputGrad)
}

func (t *trainer) send(ctx context.Context, to int, m matrix) error {
	message, err := binary.Append(nil, binary.LittleEndian, m.Data)
	if err != nil {
		return err
	}
	return t.client.Send(ctx, to, message)
}

func (t *trainer) receive(ctx context.Context, from, rows int) (matrix, error) {
	message, err := t.client.Receive(ctx, from)
	if err != nil {
		return matrix{}, err
	}
	m := newMatrix(rows, inputWidth)
	_, err = binary.Decode(message, binary.LittleEndian, m.Data)
	return m, err
}

// batch returns this lane's examples for a step. They depend on nothing else, so a
// step number is all that resuming needs.
func (t *trainer) batch(step int64) []criteo.Example {
	start := int(t.statusAt(step).Position)
	all := t.train[start:min(start+batchSize, len(t.train))]
	return all[len(all)*t.lane/t.lanes : len(all)*(t.lane+1)/t.lanes]
}

func (j *job) stepsPerEpoch() int64 { return int64(len(j.train)+batchSize-1) / batchSize }

func (j *job) steps() int64 { return j.epochs * j.stepsPerEpoch() }

// passEnd returns the step of the next checkpoint.
func (j *job) passEnd(step int64) int64 { return min((step/j.every+1)*j.every, j.steps()) }

func (j *job) statusAt(step int64) trainstatus.Status {
	epoch, position := step/j.stepsPerEpoch(), step%j.stepsPerEpoch()*batchSize
	return trainstatus.Status{Epoch: epoch, Step: step, Position: position, Examples: epoch*int64(len(j.train)) + position}
}
