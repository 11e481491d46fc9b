package hdfs

import (
	"bytes"
	"context"
	"net"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/fs"
	"github.com/ckpt/ckpt/internal/testing/faultproxy"
	"github.com/ckpt/ckpt/trainstatus"
)

// A network puts a proxy in front of every server that is dialled, DataNodes
// included.
type network struct {
	t    testing.TB
	link faultproxy.Link

	mu      sync.Mutex
	proxies map[string]*faultproxy.TCP
}

func newNetwork(t testing.TB, link faultproxy.Link) *network {
	return &network{t: t, link: link, proxies: map[string]*faultproxy.TCP{}}
}

func (n *network) proxy(address string) *faultproxy.TCP {
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.proxies[address] == nil {
		n.proxies[address] = faultproxy.NewTCP(n.t, address, n.link)
	}
	return n.proxies[address]
}

func (n *network) dial(ctx context.Context, network, address string) (net.Conn, error) {
	return new(net.Dialer).DialContext(ctx, network, n.proxy(address).Addr())
}

func (n *network) each(do func(address string, proxy *faultproxy.TCP)) {
	n.mu.Lock()
	defer n.mu.Unlock()
	for address, proxy := range n.proxies {
		do(address, proxy)
	}
}

type weights []byte

func (w weights) MarshalBinary() ([]byte, error) { return w, nil }

func (w *weights) UnmarshalBinary(data []byte) error {
	*w = bytes.Clone(data)
	return nil
}

func (w *weights) part() checkpoint.Part {
	return checkpoint.Part{Name: "model", State: checkpoint.Binary(w)}
}

// weightsAt differ at each step, and fill a dozen small blocks.
func weightsAt(step int64) weights { return noise(12*smallBlock + int(step)) }

func openSaver(t *testing.T, fsys fs.FS) *checkpoint.Saver {
	saver, err := checkpoint.Open(t.Context(), fs.Retry(fsys, fs.RetryOptions{}), checkpoint.Options{})
	require.NoError(t, err)
	t.Cleanup(func() { _ = saver.Close() })
	return saver
}

func save(ctx context.Context, saver *checkpoint.Saver, step int64) error {
	w := weightsAt(step)
	_, err := saver.SaveCheckpoint(ctx, trainstatus.Status{Step: step}, w.part())
	return err
}

func requireLoads(t *testing.T, fsys fs.FS, step int64) {
	t.Helper()
	var w weights
	info, err := checkpoint.Store{FS: fs.Retry(fsys, fs.RetryOptions{})}.Load(t.Context(), checkpoint.Newest, w.part())
	require.NoError(t, err)
	require.Equal(t, step, info.Status.Step)
	require.True(t, bytes.Equal(weightsAt(step), w))
}

// requireSteps checks that exactly these steps are stored, intact.
func requireSteps(t *testing.T, fsys fs.FS, want ...int64) {
	t.Helper()
	store := checkpoint.Store{FS: fs.Retry(fsys, fs.RetryOptions{})}
	infos, err := store.List(t.Context())
	require.NoError(t, err)
	var steps []int64
	for _, info := range infos {
		steps = append(steps, info.Status.Step)
		damage, err := store.Verify(t.Context(), info.Number)
		require.NoError(t, err)
		require.Empty(t, damage)
	}
	require.Equal(t, want, steps)
	requireLoads(t, fsys, want[len(want)-1])
}

func requireLoadFailsAsOutage(t *testing.T, fsys fs.FS) {
	t.Helper()
	w := weights("live")
	_, err := checkpoint.Store{FS: fs.Retry(fsys, fs.RetryOptions{Timeout: 100 * time.Millisecond})}.Load(t.Context(), checkpoint.Newest, w.part())
	requireOutage(t, err)
	require.NotErrorIs(t, err, checkpoint.ErrNoCheckpoint)
	require.NotErrorIs(t, err, checkpoint.ErrCorrupt)
	require.Equal(t, weights("live"), w)
}

func TestSaveAndLoadThroughCutConnections(t *testing.T) {
	url, network, opts := fresh(t), newNetwork(t, faultproxy.Link{}), smallBlocks(t)
	opts.dial = network.dial
	f := open(t, url, opts)
	saver := openSaver(t, f)
	require.NoError(t, save(t.Context(), saver, 1))

	cutDuring := func(operation func()) {
		network.each(func(address string, proxy *faultproxy.TCP) {
			if address == f.root.Host {
				proxy.CutAfter(1500)
			} else {
				proxy.CutAfter(5*smallBlock + 12345)
			}
		})
		operation()
		network.each(func(address string, proxy *faultproxy.TCP) { require.False(t, proxy.CutPending(), address) })
	}
	cutDuring(func() { require.NoError(t, save(t.Context(), saver, 2)) })
	cutDuring(func() { requireLoads(t, f, 2) })
	requireSteps(t, f, 1, 2)

	network.each(func(address string, proxy *faultproxy.TCP) { proxy.SetDown(address != f.root.Host) })
	requireLoadFailsAsOutage(t, f)
	network.each(func(address string, proxy *faultproxy.TCP) { proxy.SetDown(address == f.root.Host) })
	requireLoadFailsAsOutage(t, f)
	network.proxy(f.root.Host).SetDown(false)
	requireLoads(t, f, 2)
}

// The reply to each call that changes the NameNode is lost in turn, the commit's
// included. The save must neither fail nor think itself fenced.
func TestSaveSurvivesLostReplies(t *testing.T) {
	f, trap := openTrapped(t, fresh(t), Options{ConfDir: confDir(t)})
	saver, w := openSaver(t, f), weights("small")
	store := checkpoint.Store{FS: f}
	var saves int64
	for _, method := range []string{"rename2", "create", "mkdirs", "addBlock", "complete"} {
		for skip, sprung := 0, true; sprung; skip++ {
			trap.set(method, skip, always(replyLost))
			saves++
			_, err := saver.SaveCheckpoint(t.Context(), trainstatus.Status{Step: saves}, w.part())
			require.NoError(t, err, "%s number %d", method, skip)
			sprung = trap.disarm()
			require.True(t, sprung || skip > 0, "no %s was seen", method)

			info, err := store.Load(t.Context(), checkpoint.Newest, w.part())
			require.NoError(t, err)
			require.Equal(t, saves, info.Status.Step)
		}
	}
	infos, err := store.List(t.Context())
	require.NoError(t, err)
	require.Len(t, infos, int(saves))
}
