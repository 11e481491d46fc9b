package deploy

import (
	"crypto/rand"
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"go.yaml.in/yaml/v3"

	"github.com/ckpt/ckpt/internal/testing/testenv"
)

// An object has the fields of Kubernetes' objects that the tests read.
type object struct {
	Kind     string
	Metadata struct {
		Name   string
		Labels map[string]string
	}
	Spec struct {
		Completions         int
		Hostname, Subdomain string
		Containers          []struct {
			Command []string
			Env     []struct{ Name string }
		}
		Template *object
	}
	Status struct {
		Phase  string
		Failed int
	}
}

func documents(t *testing.T, path string) []string {
	require.FileExists(t, path)
	return strings.Split(read(path), "\n---\n")
}

func readJob(t *testing.T) (job object) {
	require.NoError(t, yaml.Unmarshal([]byte(documents(t, "job.yaml")[1]), &job))
	return job
}

// An apiServer is a real control plane with the Job controller, and no node.
type apiServer struct {
	t                  *testing.T
	token, certificate string
}

const apiAddress = "https://127.0.0.1:6443"

func startAPIServer(t *testing.T) *apiServer {
	programs := testenv.Need(t, "CKPT_TEST_KUBERNETES")
	testenv.LoopbackOnly(t)
	dir := t.TempDir()
	s := &apiServer{t, rand.Text(), filepath.Join(dir, "apiserver.crt")}
	config := fmt.Sprintf(`{kind: Config, apiVersion: v1, current-context: test,
 clusters: [{name: test, cluster: {server: %q, certificate-authority: %q}}], users: [{name: test, user: {token: %q}}],
 contexts: [{name: test, context: {cluster: test, user: test}}]}`, apiAddress, s.certificate, s.token)
	require.NoError(t, os.WriteFile(filepath.Join(dir, "config"), []byte("---\n"+config), 0o600))
	require.NoError(t, os.WriteFile(filepath.Join(dir, "tokens"), []byte(s.token+",test,1,system:masters\n"), 0o600))
	require.NoError(t, exec.Command("openssl", "genrsa", "-out", filepath.Join(dir, "key")).Run())
	daemon := func(name, args string) {
		start(t, exec.Command(filepath.Join(programs, name), strings.Fields(strings.ReplaceAll(args, "DIR", dir))...))
	}
	daemon("etcd", "--data-dir=DIR/etcd")
	daemon("kube-apiserver", `--etcd-servers=http://127.0.0.1:2379 --bind-address=127.0.0.1 --advertise-address=10.0.0.1
		--cert-dir=DIR --token-auth-file=DIR/tokens --service-cluster-ip-range=10.1.0.0/24 --service-account-issuer=test
		--service-account-key-file=DIR/key --service-account-signing-key-file=DIR/key --disable-admission-plugins=ServiceAccount`)
	await(t, "the API server", func() bool {
		_, err := s.call("GET", "/api/v1/namespaces/default", "", "")
		return err == nil
	})
	daemon("kube-controller-manager", "--kubeconfig=DIR/config --controllers=job --leader-elect=false --secure-port=0")
	return s
}

// call goes through curl, since only this thread and its children are inside the namespace.
func (s *apiServer) call(method, path, contentType, body string) (reply []byte, err error) {
	curl := exec.Command("curl", "--silent", "--fail-with-body", "--noproxy", "*", "--cacert", s.certificate, "-X", method,
		"-H", "Authorization: Bearer "+s.token, "-H", "Content-Type: "+contentType, "--data-binary", "@-", apiAddress+path)
	curl.Stdin = strings.NewReader(body)
	return curl.Output()
}

const core, batch = "/api/v1/namespaces/default/", "/apis/batch/v1/namespaces/default/"

func (s *apiServer) create(document string) (reply []byte, err error) {
	var o object
	require.NoError(s.t, yaml.Unmarshal([]byte(document), &o))
	group := map[string]string{"ConfigMap": core, "Service": core, "Job": batch, "StatefulSet": "/apis/apps/v1/namespaces/default/"}[o.Kind]
	return s.call("POST", group+strings.ToLower(o.Kind)+"s?fieldValidation=Strict", "application/yaml", document)
}

func (s *apiServer) get(path string, into any) {
	reply, err := s.call("GET", path, "", "")
	require.NoError(s.t, err, "%s", reply)
	require.NoError(s.t, json.Unmarshal(reply, into))
}

// awaitPods returns the Job's pods, once all are waiting for a node.
func (s *apiServer) awaitPods(count int) []object {
	var pods struct{ Items []object }
	await(s.t, "new pods", func() bool {
		s.get(core+"pods?fieldSelector=status.phase=Pending", &pods)
		return len(pods.Items) == count
	})
	return pods.Items
}

// endPod reports a failure, as a kubelet would.
func (s *apiServer) endPod(pod object, code int, conditions string) {
	status := fmt.Sprintf(`{"status": {"phase": "Failed", "conditions": [%s],
		"containerStatuses": [{"name": "trainer", "state": {"terminated": {"exitCode": %d}}}]}}`, conditions, code)
	reply, err := s.call("PATCH", core+"pods/"+pod.Metadata.Name+"/status", "application/merge-patch+json", status)
	require.NoError(s.t, err, "%s", reply)
}

func TestKubernetesAcceptsTheManifestsAndCountsOnlyFailures(t *testing.T) {
	s := startAPIServer(t)
	reply, _ := s.create(strings.Replace(documents(t, "job.yaml")[1], "backoffLimit", "backoffLimits", 1))
	require.Contains(t, string(reply), "unknown field")

	paths, err := filepath.Glob("*.yaml")
	require.NoError(t, err)
	for _, path := range paths {
		for _, document := range documents(t, path) {
			reply, err := s.create(document)
			require.NoError(t, err, "%s: %s", path, reply)
		}
	}

	size := readJob(t).Spec.Completions
	pods := s.awaitPods(size)
	s.requireRanksCanMeet(pods)
	s.endPod(pods[0], 137, `{"type": "DisruptionTarget", "status": "True"}`)
	s.endPod(pods[1], 75, "")
	s.endPod(s.awaitPods(size)[0], 1, "")
	s.awaitPods(size)
	var job object
	s.get(batch+"jobs/train", &job)
	require.Equal(t, 1, job.Status.Failed)
}

func (s *apiServer) requireRanksCanMeet(pods []object) {
	var service struct {
		Spec struct{ Selector map[string]string }
	}
	s.get(core+"services/"+pods[0].Spec.Subdomain, &service)
	first := pods[slices.IndexFunc(pods, func(pod object) bool { return strings.HasSuffix(pod.Spec.Hostname, "-0") })]
	require.Subset(s.t, first.Metadata.Labels, service.Spec.Selector)
	trainer := first.Spec.Containers[0]
	require.Subset(s.t, trainer.Command, []string{fmt.Sprint("--nnodes=", len(pods)), "--master-addr=" + first.Spec.Hostname + "." + first.Spec.Subdomain})
	require.Contains(s.t, trainer.Command, "--node-rank=$("+trainer.Env[0].Name+")")
}
