package deploy

import (
	"encoding/json"
	"fmt"
	"net/url"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/internal/testing/faultproxy"
	"github.com/ckpt/ckpt/internal/testing/testenv"
)

// A job runs the command of job.yaml on two nodes, with two ranks on each.
type job struct {
	*testing.T
	nodes [2]node
	// Each node has a volume for its cache, and an address that leads to the S3 server.
	caches, s3 [2]string
	command    []string
	// root is as the test reaches it.
	root string
}

// A pod has a PID namespace of its own, and so ends with its first process.
type pod struct {
	*process
	t *testing.T
}

func (j *job) startPods(flags ...string) (pods [2]*pod) {
	// Lock files would show the pods to each other.
	const enter = `for own in /dev/shm /tmp/ckpt-writers-0; do mkdir -pm 700 $own; mount -t tmpfs -o mode=700 none $own; done; exec "$@"`
	for i, n := range j.nodes {
		fillIn := strings.NewReplacer("$(JOB_COMPLETION_INDEX)", strconv.Itoa(i), "=gpu", "=2", "train-0.train", j.nodes[0].address,
			"=/cache", "="+j.caches[i], "=/memory", "=/dev/shm", "s3://my-bucket/runs/exp1", strings.Replace(j.root, j.s3[1], j.s3[i], 1))
		args := []string{"unshare", "--pid", "--kill-child", "--mount-proc", "sh", "-ec", enter, "sh"}
		for _, arg := range slices.Concat(j.command, flags) {
			args = append(args, fillIn.Replace(arg))
		}
		pods[i] = &pod{start(j.T, n.command(args...)), j.T}
	}
	return pods
}

func (p *pod) signal(sig syscall.Signal) {
	first, err := strconv.Atoi(strings.TrimSpace(read(fmt.Sprintf("/proc/%d/task/%[1]d/children", p.Process.Pid))))
	require.NoError(p.t, err)
	require.NoError(p.t, syscall.Kill(first, sig))
}

func (p *pod) exitCode() int {
	timer := time.AfterFunc(5*time.Minute, func() { _ = p.Process.Kill() })
	defer timer.Stop()
	_ = p.Wait()
	return p.ProcessState.ExitCode()
}

type result struct {
	Step        int
	ResumedFrom int `json:"resumed_from"`
	Accuracy    float64
	Digest      string
}

func (j *job) runToTheEnd(flags ...string) (r result) {
	pods := j.startPods(flags...)
	require.Equal(j, []int{0, 0}, []int{pods[0].exitCode(), pods[1].exitCode()})
	require.NoError(j, json.Unmarshal([]byte(regexp.MustCompile(`\{"step".*`).FindString(read(pods[0].log))), &r))
	return r
}

func (j *job) startAndPass(step int) [2]*pod {
	pods := j.startPods()
	await(j.T, "a checkpoint", func() bool { return newestStep(j.root) > step })
	return pods
}

func TestInterruptedNodesReachTheBitsOfAnUnbrokenRun(t *testing.T) {
	testenv.Need(t, "CKPT_TEST_LONG")
	script, flags := setUp(t)
	command := readJob(t).Spec.Template.Spec.Containers[0].Command
	command[slices.Index(command, "/app/fashion.py")] = script
	command = slices.Concat(command, flags, []string{"--steps=400", "--save-every=20"})
	t.Run("FSDP2", func(t *testing.T) { interruptNodes(t, command) })
	t.Run("DDP", func(t *testing.T) { interruptNodes(t, append(command, "--ddp", "--steps=1000")) })
}

func interruptNodes(t *testing.T, command []string) {
	bucket, err := url.Parse(testenv.Need(t, "CKPT_TEST_S3"))
	require.NoError(t, err)
	server := strings.TrimPrefix(bucket.Query().Get("endpoint"), "http://")
	j := &job{T: t, command: command}
	j.nodes = newNodes(t, func(i int) {
		// The proxy listens on this thread, and dials on others.
		j.caches[i], j.s3[i] = t.TempDir(), faultproxy.NewTCP(t, server, faultproxy.Link{}).Addr()
	})
	newRoot := func() string { return strings.Replace(testenv.Remote(t, "CKPT_TEST_S3"), server, j.s3[1], 1) }

	j.root = newRoot()
	want := j.runToTheEnd("--save-every=1000000")
	require.Greater(t, want.Accuracy, 0.75)

	// One pod is evicted, and the other hears of it only through the ranks.
	j.root = newRoot()
	pods := j.startAndPass(0)
	pods[1].signal(syscall.SIGTERM)
	require.Equal(t, []int{75, 75}, []int{pods[0].exitCode(), pods[1].exitCode()})
	saved := requireStopSaved(t, j.root, 0)

	// One node is lost with its disk. That is no preemption.
	pods = j.startAndPass(saved)
	pods[0].signal(syscall.SIGKILL)
	j.caches[0] = t.TempDir()
	require.Equal(t, 1, pods[1].exitCode())
	saved = newestStep(j.root)

	got := j.runToTheEnd()
	require.GreaterOrEqual(t, got.ResumedFrom, saved)
	require.Less(t, got.ResumedFrom, want.Step)
	got.ResumedFrom = 0
	require.Equal(t, want, got)
}
