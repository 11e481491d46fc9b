package deploy

import (
	"fmt"
	"os"
	"os/exec"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/internal/testing/testenv"
)

// A node is a network namespace with a cable to the other one.
type node struct{ address, namespace string }

func (n node) command(args ...string) *exec.Cmd {
	return exec.Command("nsenter", append([]string{"--net=" + n.namespace}, args...)...)
}

// newNodes calls within from inside each namespace, and leaves the calling goroutine in the second.
func newNodes(t *testing.T, within func(index int)) (nodes [2]node) {
	t.Setenv("GLOO_SOCKET_IFNAME", "eth0")
	for i := range nodes {
		testenv.LoopbackOnly(t)
		namespace, err := os.Open("/proc/thread-self/ns/net")
		require.NoError(t, err)
		t.Cleanup(func() { namespace.Close() })
		nodes[i] = node{fmt.Sprint("10.0.0.", i+1), fmt.Sprintf("/proc/%d/fd/%d", os.Getpid(), namespace.Fd())}
		within(i)
	}
	ip := func(n node, args string) {
		out, err := n.command(strings.Fields("ip " + args)...).CombinedOutput()
		require.NoError(t, err, "%s", out)
	}
	ip(nodes[0], "link add name eth0 type veth peer name eth0 netns "+nodes[1].namespace)
	for _, n := range nodes {
		ip(n, "address add "+n.address+"/24 dev eth0")
		ip(n, "link set eth0 up")
	}
	return nodes
}
