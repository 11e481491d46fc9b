package deploy

import (
	"crypto/rand"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/internal/testing/testenv"
)

const slurmConf = `ClusterName=test
SlurmctldHost=HOST(10.0.0.2)
SlurmUser=root
AuthInfo=socket=DIR/munge.sock,cred_expire=5
StateSaveLocation=DIR/state
SlurmdSpoolDir=DIR/spool-%n
SlurmctldPidFile=DIR/slurmctld.pid
SlurmdPidFile=DIR/slurmd-%n.pid
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
KillWait=60
GresTypes=gpu
NodeName=10.0.0.[1-2] CPUs=2 Gres=gpu:2
PartitionName=all Nodes=ALL Default=YES
`

// A cluster is a real Slurm of two nodes, which are named by their addresses. Their GPUs are empty files.
type cluster struct {
	t   *testing.T
	dir string
	// script is the shipped one, and job the ID of its newest submission.
	script, job string
}

func startCluster(t *testing.T) *cluster {
	c := &cluster{t: t, dir: t.TempDir(), script: filepath.Join(testenv.Checkout(t), "examples/deploy/train.sbatch")}
	nodes := newNodes(t, func(int) {})
	host, err := os.Hostname()
	require.NoError(t, err)
	host, _, _ = strings.Cut(host, ".")
	conf := strings.NewReplacer("HOST", host, "DIR", c.dir).Replace(slurmConf)
	for name, text := range map[string]string{
		"slurm.conf": conf, "munge.key": rand.Text() + rand.Text(),
		"gres.conf": "Name=gpu File=" + c.path("gpu[0-1]\n"), "gpu0": "", "gpu1": "",
	} {
		require.NoError(t, os.WriteFile(c.path(name), []byte(text), 0o600))
	}
	t.Setenv("SLURM_CONF", c.path("slurm.conf"))

	c.daemon("munged", "--foreground", "--force", "--socket", c.path("munge.sock"), "--key-file", c.path("munge.key"),
		"--pid-file", c.path("munge.pid"), "--seed-file", c.path("munge.seed"))
	await(t, "munged", func() bool { _, err := os.Stat(c.path("munge.sock")); return err == nil })
	c.daemon("slurmctld", "-D")
	for _, n := range nodes {
		start(t, n.command("slurmd", "-D", "-N", n.address))
	}
	await(t, "the nodes", func() bool { return c.run("sinfo", "-h", "-o", "%t %D") == "idle 2" })
	t.Cleanup(func() {
		if t.Failed() {
			t.Log("the jobs wrote:\n" + read(c.path("job.out")))
		}
		c.run("scancel", "--full", "--signal=KILL", "--partition=all")
		await(t, "the jobs' processes to end", func() bool { return c.run("squeue", "-h", "--states=R,CG") == "" })
	})
	return c
}

func (c *cluster) path(name string) string { return filepath.Join(c.dir, name) }

func (c *cluster) daemon(name string, args ...string) { start(c.t, exec.Command(name, args...)) }

// run returns a command's output, which is empty if it fails.
func (c *cluster) run(name string, args ...string) string {
	cmd := exec.Command(name, args...)
	cmd.Dir = c.dir
	out, _ := cmd.Output()
	return strings.TrimSpace(string(out))
}

func (c *cluster) submit(args ...string) {
	c.job = c.run("sbatch", append([]string{"--parsable", "--output=job.out", "--gpus-per-node=2", c.script}, args...)...)
	require.NotEmpty(c.t, c.job)
	await(c.t, "the job to start", func() bool { return c.state() != "PENDING" })
}

func (c *cluster) state() string {
	return c.run("squeue", "-h", "--states=all", "-j", c.job, "-o", "%T")
}

// requireEnd waits until the job's present start has ended.
func (c *cluster) requireEnd(want string) {
	c.t.Helper()
	var state string
	await(c.t, "the job to end", func() bool {
		state = c.state()
		return state != "RUNNING" && state != "COMPLETING"
	})
	require.Equal(c.t, want, state)
}

func TestSlurmScriptRequeuesAndResumes(t *testing.T) {
	testenv.Need(t, "CKPT_TEST_SLURM")
	script, flags := setUp(t)
	t.Setenv("PATH", os.Getenv("PATH")+":/usr/sbin")
	c := startCluster(t)
	root := c.path("root")
	trainer := slices.Concat([]string{script, "--root", root, "--cache-dir", c.path("cache"), "--save-every=50"}, flags)
	saved := 0
	awaitProgress := func() { await(t, "a checkpoint", func() bool { return newestStep(root) > saved }) }

	c.submit(append(trainer, "--steps=1000000000")...)
	awaitProgress()
	c.run("scontrol", "update", "JobId="+c.job, "TimeLimit=5") // Slurm warns at its next look at the clock
	c.requireEnd("PENDING")
	c.run("scontrol", "update", "JobId="+c.job, "TimeLimit=240")
	saved = requireStopSaved(t, root, saved)

	awaitProgress()
	oneNode, err := strconv.Atoi(c.run("pgrep", "--full", "^ckpt run .* --node-rank=1 .*"+root))
	require.NoError(t, err)
	require.NoError(t, syscall.Kill(oneNode, syscall.SIGTERM))
	c.requireEnd("PENDING")
	saved = requireStopSaved(t, root, saved)

	awaitProgress()
	c.run("scancel", c.job)
	c.requireEnd("CANCELLED")
	saved = requireStopSaved(t, root, saved)

	c.submit(append(trainer, "--steps="+strconv.Itoa(saved+1))...)
	c.requireEnd("COMPLETED")
	require.Equal(t, saved+1, newestStep(root))

	c.submit("--no-python", "false")
	c.requireEnd("FAILED")
}
