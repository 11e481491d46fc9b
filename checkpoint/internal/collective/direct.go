package collective

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"path"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/ckpt/ckpt/checkpoint/internal/peer"
	"github.com/ckpt/ckpt/fs"
	"github.com/ckpt/ckpt/internal/wait"
)

const (
	// A rank that the Hub has not answered uses the way back for so long.
	detourTime = 30 * time.Second
	// A wait at the Hub ends as soon as its message comes, so it need not be short.
	shortestAwait, longestAwait = 250 * time.Millisecond, peer.Patience / 2
)

// direct is the Transport of ranks that have links to rank 0's Hub. It is only for names that one
// rank publishes, since a name may be both in the Hub and on the way back.
//
// A rank that cannot reach the Hub reports on the way back, and looks for the decision there. So rank 0
// looks there for the reports that are late, and publishes every decision in both places.
type direct struct {
	group Group
	hub   *Hub // on rank 0
	link  peer.Endpoint
	// back is nil if there is no way back.
	back     Transport
	failedAt atomic.Pointer[time.Time]
}

// UseLinks makes the Group's lanes, also those that exist, meet at hub, which rank 0 serves.
// All ranks call it between the same two rounds. Meetings stay in the store.
func (g Group) UseLinks(link peer.Endpoint, hub *Hub) {
	g.links.Store(&direct{group: g, hub: hub, link: link, back: g.Transport})
}

// NewLinkedLane returns a lane that makes no call to the store, and so fails while a link is cut.
func (g Group) NewLinkedLane(name string, link peer.Endpoint, hub *Hub) *Lane {
	g.Transport, g.links = &direct{group: g, hub: hub, link: link}, nil
	g.isFenced = func(context.Context) bool { return false }
	return g.NewLane(name)
}

var errDetour = errors.New("the link to rank 0 has failed a moment ago")

func (d *direct) ask(ctx context.Context, request hubRequest) ([]byte, error) {
	if d.group.Rank == 0 {
		wait.Yield(ctx, request.Verb+" "+request.Name)
		return d.hub.do(ctx, request)
	}
	if failedAt := d.failedAt.Load(); failedAt != nil && time.Since(*failedAt) < detourTime {
		return nil, errDetour
	}
	args, err := json.Marshal(request)
	if err != nil {
		return nil, err
	}
	reply, err := peer.Ask(ctx, d.link, 0, peer.Request{Op: HubOp, Args: args})
	if err != nil && ctx.Err() == nil && d.back != nil {
		d.failedAt.Store(new(time.Now()))
		d.group.Logger.Info("meeting the other ranks in the store for a while", "error", err)
	}
	return reply, fs.Transient(err)
}

func (d *direct) isLeaderWithWayBack() bool { return d.group.Rank == 0 && d.back != nil }

func (d *direct) Publish(ctx context.Context, name string, message any) error {
	data, err := json.Marshal(message)
	if err != nil {
		return err
	}
	_, err = d.ask(wait.Linger(ctx), hubRequest{Verb: "publish", awaited: awaited{Name: name}, Message: data})
	if err != nil && d.back != nil {
		return d.back.Publish(ctx, name, message)
	}
	if err == nil {
		wait.NoteProgress(ctx)
	}
	if d.isLeaderWithWayBack() && strings.HasPrefix(path.Base(name), decisionPrefix) {
		ctx, cancel := wait.WithTimeout(wait.Linger(ctx), peer.Patience)
		defer cancel()
		_ = d.back.Publish(ctx, name, message) // it stands, and only a rank without a link times out
	}
	return err
}

func (d *direct) Read(ctx context.Context, name string, message any) error {
	data, err := d.ask(ctx, hubRequest{Verb: "read", awaited: awaited{Name: name}})
	switch {
	case err == nil && len(data) > 0:
		return json.Unmarshal(data, message)
	case err != nil && d.back != nil, d.isLeaderWithWayBack():
		if mayExist, err := d.back.MayExist(ctx, name); !mayExist {
			return cmp.Or(err, fs.ErrNotExist)
		}
		return d.back.Read(ctx, name, message)
	}
	return cmp.Or(err, fs.ErrNotExist)
}

func (d *direct) MayExist(context.Context, string) (bool, error) { return true, nil }

func (d *direct) List(ctx context.Context, folder string) (names []string, _ error) {
	data, err := d.ask(ctx, hubRequest{Verb: "list", awaited: awaited{Name: folder}})
	if err != nil && d.back != nil {
		return d.back.List(ctx, folder)
	}
	if err == nil {
		err = json.Unmarshal(data, &names)
	}
	isLane := path.Dir(folder) == d.group.job
	if !d.isLeaderWithWayBack() || !isLane && len(names) == d.group.WorldSize {
		return names, err
	}
	ctx, cancel := wait.WithTimeout(ctx, peer.Patience)
	defer cancel()
	detoured, _ := d.back.List(ctx, folder) // an outage must not part the ranks that have links
	return slices.Compact(slices.Sorted(slices.Values(append(names, detoured...)))), nil
}

// Remove is called only by rank 0.
func (d *direct) Remove(ctx context.Context, folder string) error {
	_, err := d.ask(ctx, hubRequest{Verb: "remove", awaited: awaited{Name: folder}})
	if d.back != nil {
		return d.back.Remove(ctx, folder)
	}
	return err
}

// await waits for about pause, or until what is awaited has come.
func (d *direct) await(ctx context.Context, a awaited, pause time.Duration) error {
	_, err := d.ask(ctx, hubRequest{Verb: "await", awaited: a, Limit: min(max(pause, shortestAwait), longestAwait)})
	wait.Yield(ctx, a.Name)
	if err != nil || ctx.Err() != nil {
		return wait.Sleep(ctx, pause)
	}
	return nil
}
