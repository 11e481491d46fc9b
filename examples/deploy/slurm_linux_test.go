package deploy

import (
	"crypto/rand"
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/internal/testing/testenv"
)

const slurmConf = `ClusterName=test
SlurmctldHost=HOST(127.0.0.1)
SlurmUser=root
AuthInfo=socket=DIR/munge.sock,cred_expire=5
StateSaveLocation=DIR/state
SlurmdSpoolDir=DIR/spool
SlurmctldPidFile=DIR/slurmctld.pid
SlurmdPidFile=DIR/slurmd.pid
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
KillWait=60
NodeName=localhost NodeAddr=127.0.0.1 CPUs=2
PartitionName=all Nodes=localhost Default=YES
`

// A cluster is a real Slurm of one node.
type cluster struct {
	t   *testing.T
	dir string
}

func startCluster(t *testing.T) *cluster {
	c := &cluster{t, t.TempDir()}
	host, err := os.Hostname()
	require.NoError(t, err)
	host, _, _ = strings.Cut(host, ".")
	conf := strings.NewReplacer("HOST", host, "DIR", c.dir).Replace(slurmConf)
	require.NoError(t, os.WriteFile(c.path("slurm.conf"), []byte(conf), 0o600))
	require.NoError(t, os.WriteFile(c.path("munge.key"), []byte(rand.Text()+rand.Text()), 0o600))
	t.Setenv("SLURM_CONF", c.path("slurm.conf"))

	c.daemon("munged", "--foreground", "--force", "--socket", c.path("munge.sock"), "--key-file", c.path("munge.key"),
		"--pid-file", c.path("munge.pid"), "--seed-file", c.path("munge.seed"))
	c.await("munged", func() bool { _, err := os.Stat(c.path("munge.sock")); return err == nil })
	c.daemon("slurmctld", "-D")
	c.daemon("slurmd", "-D", "-N", "localhost")
	c.await("the node", func() bool { return c.run("sinfo", "-h", "-o", "%t") == "idle" })
	return c
}

func (c *cluster) path(name string) string { return filepath.Join(c.dir, name) }

func (c *cluster) daemon(name string, args ...string) {
	log, err := os.Create(c.path(name + ".log"))
	require.NoError(c.t, err)
	defer log.Close()
	cmd := exec.Command(name, args...)
	cmd.Dir, cmd.Stdout, cmd.Stderr = c.dir, log, log
	cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	require.NoError(c.t, cmd.Start())
	c.t.Cleanup(func() {
		_ = cmd.Process.Kill()
		_ = cmd.Wait()
		if c.t.Failed() {
			c.t.Logf("%s:\n%s", name, c.read(name+".log"))
		}
	})
}

func (c *cluster) read(name string) string {
	text, _ := os.ReadFile(c.path(name))
	return string(text)
}

// run returns a command's output, which is empty if it fails.
func (c *cluster) run(name string, args ...string) string {
	cmd := exec.Command(name, args...)
	cmd.Dir = c.dir
	out, _ := cmd.Output()
	return strings.TrimSpace(string(out))
}

// await polls on the test's own thread, the only one inside the namespace.
func (c *cluster) await(what string, ready func() bool) {
	c.t.Helper()
	for deadline := time.Now().Add(3 * time.Minute); !ready(); time.Sleep(200 * time.Millisecond) {
		require.True(c.t, time.Now().Before(deadline), "waiting for %s; the job wrote:\n%s", what, c.read("job.out"))
	}
}

func TestSlurmScriptRequeuesAndResumes(t *testing.T) {
	testenv.Need(t, "CKPT_TEST_SLURM")
	python := testenv.Need(t, "CKPT_TEST_PYTHON")
	ckpt := testenv.Build(t, "../../cmd/ckpt")
	here, err := os.Getwd()
	require.NoError(t, err)
	t.Setenv("PATH", filepath.Dir(ckpt)+":"+os.Getenv("PATH")+":/usr/sbin")
	t.Setenv("PYTHONPATH", filepath.Join(here, "../../python/src"))
	t.Setenv("OMP_NUM_THREADS", "1")
	t.Setenv("GLOO_SOCKET_IFNAME", "lo")
	testenv.LoopbackOnly(t)
	c := startCluster(t)

	root := c.path("root")
	job := c.run("sbatch", "--parsable", "--output=job.out", filepath.Join(here, "train.sbatch"),
		root, python, filepath.Join(here, "../pytorch/train.py"), "--steps=1000000000", "--save-every=50")
	require.NotEmpty(t, job)
	state := func() string { return c.run("squeue", "-h", "--states=all", "-j", job, "-o", "%T") }
	t.Cleanup(func() {
		c.run("scancel", "--full", "--signal=KILL", job)
		c.await("the job's processes to end", func() bool { return c.run("squeue", "-h", "--states=R,CG") == "" })
	})
	newestStep := func() int {
		var checkpoints []struct {
			Step      int
			WorldSize int `json:"world_size"`
		}
		if json.Unmarshal([]byte(c.run("ckpt", "ls", root, "--json")), &checkpoints) != nil || len(checkpoints) == 0 {
			return 0
		}
		require.Equal(t, 2, checkpoints[0].WorldSize)
		return checkpoints[len(checkpoints)-1].Step
	}
	requireSavedOnExit := func(from int) int {
		step := newestStep()
		require.Contains(t, c.read("job.out"), fmt.Sprintf(`{"step": %d, "resumed_from": %d,`, step, from))
		return step
	}

	c.await("a checkpoint", func() bool { return newestStep() > 0 })
	c.run("scancel", "--signal=USR1", job) // as the approach of the time limit does
	c.await("the requeue", func() bool { return state() == "PENDING" })
	first := requireSavedOnExit(0)

	c.await("progress after the requeue", func() bool { return newestStep() > first })
	c.run("scancel", job)
	c.await("the job to stop", func() bool { return state() == "CANCELLED" || state() == "PENDING" })
	require.Equal(t, "CANCELLED", state())
	requireSavedOnExit(first)
}
