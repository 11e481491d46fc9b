package hdfs

import (
	"bytes"
	"context"
	"fmt"
	"log/slog"
	"net"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	gohdfs "github.com/colinmarc/hdfs/v2"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/fs"
	"github.com/ckpt/ckpt/internal/testing/hdfstest"
)

// A clusterTest has a folder of its own on a cluster with two NameNodes.
type clusterTest struct {
	*hdfstest.Cluster
	url  string
	opts Options
}

// One cluster serves all, since it takes seconds to start. The tests that leave
// it the worse for wear come last.
func TestCluster(t *testing.T) {
	cluster := hdfstest.StartHA(t)
	run := func(t *testing.T, name string, test func(clusterTest, *testing.T)) {
		t.Run(name, func(t *testing.T) {
			test(clusterTest{cluster, cluster.URL + "/" + name, Options{ConfDir: cluster.ConfDir}}, t)
		})
	}
	run(t, "EveryBlockIsSynced", clusterTest.everyBlockIsSynced)
	run(t, "LateBlockReports", clusterTest.lateBlockReports)
	run(t, "SafeMode", clusterTest.safeMode)
	run(t, "Quotas", clusterTest.quotas)
	run(t, "EncryptionZone", clusterTest.encryptionZone)
	run(t, "DataNodeOutOfReach", clusterTest.dataNodeOutOfReach)
	t.Run("Parallel", func(t *testing.T) {
		run(t, "WriteOutlastsLease", clusterTest.writeOutlastsLease)
		run(t, "SilentNameNode", clusterTest.silentNameNode)
		run(t, "CopiedWithHadoopShell", clusterTest.copiedWithHadoopShell)
	})
	run(t, "RottenBlocks", clusterTest.rottenBlocks)
	run(t, "PlannedFailover", clusterTest.plannedFailover)
	run(t, "KilledNameNode", clusterTest.killedNameNode)
	run(t, "KilledDataNodes", clusterTest.killedDataNodes)
}

func (c clusterTest) everyBlockIsSynced(t *testing.T) {
	fsyncs := func() (n int) {
		for _, datanode := range c.DataNodes {
			n += datanode.Fsyncs(t)
		}
		return n
	}
	const blocks, copies = 4, 2
	before := fsyncs()
	require.NoError(t, fs.WriteFile(t.Context(), open(t, c.url, c.opts), "f", noise((blocks-1)*hdfstest.BlockSize+1)))
	require.Equal(t, blocks*copies, fsyncs()-before)
}

// With one block the NameNode commits it at the first try to close; with two it does not.
func (c clusterTest) lateBlockReports(t *testing.T) {
	f := open(t, c.url, c.opts)
	files := map[string][]byte{"one": noise(9), "two": noise(hdfstest.BlockSize + 9)}
	for _, datanode := range c.DataNodes {
		datanode.HoldReports(t)
	}
	var writers errgroup.Group
	for name, data := range files {
		writers.Go(func() error { return fs.WriteFile(t.Context(), f, name, data) })
	}
	time.Sleep(1500 * time.Millisecond)
	for _, datanode := range c.DataNodes {
		datanode.SendReports(t)
	}
	require.NoError(t, writers.Wait())
	for name, data := range files {
		requireFile(t, f, name, data)
	}
}

func (c clusterTest) safeMode(t *testing.T) {
	f := open(t, c.url, c.opts)
	c.NameNodes[0].EnterSafeMode(t)
	defer c.NameNodes[0].LeaveSafeMode(t)
	err := f.Mkdir(t.Context(), "dir")
	requireOutage(t, err)
	require.ErrorContains(t, err, "safe mode")
}

func (c clusterTest) quotas(t *testing.T) {
	f := open(t, c.url, c.opts)
	saver := openSaver(t, f)
	for step := range int64(3) {
		require.NoError(t, save(t.Context(), saver, step))
	}
	for _, quota := range [][2]int64{{1 << 20, 1}, {1, 1 << 40}} {
		c.NameNodes[0].SetQuota(t, f.root.Path, quota[0], quota[1])
		require.ErrorIs(t, save(t.Context(), saver, 9), syscall.EDQUOT)
	}
	_, err := checkpoint.Store{FS: f}.Prune(t.Context(), checkpoint.Policy{Last: 1}, checkpoint.PruneOptions{})
	require.NoError(t, err)
	requireSteps(t, f, 2)
}

// withCopies returns the options for a client that keeps so many copies of a block.
func (c clusterTest) withCopies(t *testing.T, copies int) Options {
	conf, opts := c.Conf(), Options{ConfDir: t.TempDir()}
	conf["dfs.replication"] = strconv.Itoa(copies)
	hdfstest.WriteConf(t, opts.ConfDir, conf)
	return opts
}

// A client that cannot reach DataNodes must not settle for one copy.
func (c clusterTest) dataNodeOutOfReach(t *testing.T) {
	opts := c.withCopies(t, 3)
	var refusals atomic.Int32
	opts.dial = wiretap(func(message []byte) fate {
		if bytes.HasPrefix(message, []byte(writeBlockOp)) && refusals.Add(-1) >= 0 {
			return requestLost
		}
		return delivered
	}).dial
	f := open(t, c.url, opts)
	refusals.Store(2)
	requireOutage(t, fs.WriteFile(t.Context(), f, "f", noise(77)))
	require.NoError(t, fs.WriteFile(t.Context(), f, "f", noise(77)))
	require.Len(t, c.Replicas(t, noise(77)), 3)
}

// A frozen NameNode accepts connections and never answers.
func (c clusterTest) silentNameNode(t *testing.T) {
	t.Parallel()
	frozen, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	defer frozen.Close()
	settings, err := loadSettings("ha", c.opts)
	require.NoError(t, err)
	settings.timeout = 3 * time.Second
	settings.client.Addresses = append([]string{frozen.Addr().String()}, settings.client.Addresses...)
	var waits atomic.Int32
	settings.dial = func(ctx context.Context, network, address string) (net.Conn, error) {
		if address == frozen.Addr().String() {
			waits.Add(1)
		}
		return new(net.Dialer).DialContext(ctx, network, address)
	}
	sessions := newPool(settings)
	defer sessions.close()
	for range 3 {
		s, err := sessions.borrow(t.Context())
		require.NoError(t, err)
		defer s.release()
	}
	require.EqualValues(t, 1, waits.Load(), "later connections must go straight to the active NameNode")
}

func (c clusterTest) writeOutlastsLease(t *testing.T) {
	t.Parallel()
	const lease = 4 * time.Second
	c.NameNodes[0].SetLease(t, lease)
	defer c.NameNodes[0].SetLease(t, time.Minute)
	f, ctx, data := open(t, c.url, c.opts), t.Context(), noise(3*hdfstest.BlockSize)

	// A writer that does not renew, to show that the lease does run out.
	require.NoError(t, f.Mkdir(ctx, "."))
	dead, err := gohdfs.NewClient(f.settings.client)
	require.NoError(t, err)
	_, err = dead.Create(f.root.Path + "/dead")
	require.NoError(t, err)
	require.NoError(t, dead.Close())

	rival := bareClient(t, f)
	require.NoError(t, f.Create(ctx, "slow", 0, inHalves(data, func() {
		time.Sleep(max(lease, idleTime) + time.Second)
		_, err := rival.Append(f.root.Path + "/dead")
		require.NoError(t, err)
		_, err = rival.Append(f.root.Path + "/slow")
		require.True(t, strings.HasSuffix(remoteException(err).Exception(), "AlreadyBeingCreatedException"), err)
	})))
	requireFile(t, f, "slow", data)
}

func (c clusterTest) copiedWithHadoopShell(t *testing.T) {
	t.Parallel()
	local := filepath.Join(t.TempDir(), "up")
	saver := openSaver(t, fs.Local(local))
	require.NoError(t, save(t.Context(), saver, 1))
	require.NoError(t, saver.Close())
	c.Shell(t, "-put", local, c.url)
	f := open(t, c.url, c.opts)
	requireSteps(t, f, 1)

	require.NoError(t, save(t.Context(), openSaver(t, f), 2))
	back := filepath.Join(t.TempDir(), "down")
	c.Shell(t, "-get", c.url, back)
	requireSteps(t, fs.Local(back), 1, 2)
}

func (c clusterTest) rottenBlocks(t *testing.T) {
	f := open(t, c.url, c.opts)
	saver := openSaver(t, f)
	require.NoError(t, save(t.Context(), saver, 10))
	require.NoError(t, save(t.Context(), saver, 11))
	block := weightsAt(11)[hdfstest.BlockSize:][:hdfstest.BlockSize]
	replicas := c.Replicas(t, block)
	require.Len(t, replicas, 2)
	block[70_000] ^= 1

	require.NoError(t, os.WriteFile(replicas[0], block, 0o600))
	requireLoads(t, f, 11)
	require.NoError(t, os.WriteFile(replicas[1], block, 0o600))
	_, err := fs.ReadFile(t.Context(), f, "ckpt-00000002/model/value.bin")
	require.ErrorIs(t, err, syscall.EBADMSG)
	require.False(t, fs.IsTransient(err))
	requireLoads(t, f, 10)
}

// saveThrough saves steps 1, 2 and 3. The second stops before its third block
// while strike runs, and has met an error by the time repair runs.
func (c clusterTest) saveThrough(t *testing.T, strike, repair func()) *FS {
	f, trap := openTrapped(t, c.url, c.opts)
	retried := make(chan struct{})
	logger := slog.New(slog.NewTextHandler(&closeOnWrite{done: retried}, nil))
	saver, err := checkpoint.Open(t.Context(), fs.Retry(f, fs.RetryOptions{Logger: logger}), checkpoint.Options{})
	require.NoError(t, err)
	defer saver.Close()
	require.NoError(t, save(t.Context(), saver, 1))

	stopped, struck, saved := make(chan struct{}), make(chan struct{}), make(chan error, 1)
	trap.set("addBlock", 3, func() fate {
		close(stopped)
		select {
		case <-struck:
		case <-t.Context().Done():
		}
		return delivered
	})
	go func() { saved <- save(t.Context(), saver, 2) }()
	await := func(event <-chan struct{}) {
		select {
		case <-event:
		case err := <-saved:
			require.FailNow(t, "the save ended without meeting the fault", "error: %v", err)
		}
	}
	await(stopped)
	strike()
	close(struck)
	await(retried)
	repair()
	require.NoError(t, <-saved)
	require.NoError(t, save(t.Context(), saver, 3))
	requireSteps(t, f, 1, 2, 3)
	return f
}

type closeOnWrite struct {
	once sync.Once
	done chan struct{}
}

func (c *closeOnWrite) Write(p []byte) (int, error) {
	c.once.Do(func() { close(c.done) })
	return len(p), nil
}

func (c clusterTest) plannedFailover(t *testing.T) {
	c.saveThrough(t, func() { c.NameNodes[0].StandBy(t) }, func() { c.NameNodes[1].Activate(t) })
	c.NameNodes[1].StandBy(t)
	c.NameNodes[0].Activate(t)
}

func (c clusterTest) killedNameNode(t *testing.T) {
	c.saveThrough(t, c.NameNodes[0].Kill, func() { c.NameNodes[1].Activate(t) })
}

// With three copies, the NameNode puts the dead node into every pipeline.
func (c clusterTest) killedDataNodes(t *testing.T) {
	f, data := open(t, c.url, c.withCopies(t, 3)), noise(4*hdfstest.BlockSize+2*packetSize)
	saver := openSaver(t, f)
	require.NoError(t, save(t.Context(), saver, 1))
	attempts := 0
	require.NoError(t, fs.Retry(f, fs.RetryOptions{}).Create(t.Context(), "f", 0, inHalves(data, func() {
		attempts++
		c.DataNodes[0].Kill() // in the middle of a block
	})))
	require.Greater(t, attempts, 1)
	requireFile(t, f, "f", data)
	require.NoError(t, save(t.Context(), saver, 2))

	// Each new client finds the dead node for itself, at any place in the pipeline.
	for i := range 6 {
		block := noise(1000 + i)
		require.NoError(t, fs.WriteFile(t.Context(), open(t, c.url, c.withCopies(t, 3)), fmt.Sprint("new", i), block))
		require.Len(t, c.Replicas(t, block), 2)
	}
	requireSteps(t, f, 1, 2)

	c.DataNodes[1].Kill()
	c.DataNodes[2].Kill()
	requireLoadFailsAsOutage(t, f)
}
