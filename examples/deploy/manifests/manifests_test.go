// Package manifests checks the example manifests against the Kubernetes API
// types. It is a module of its own so that ckpt does not depend on them.
package manifests

import (
	"bufio"
	"errors"
	"io"
	"os"
	"path/filepath"
	"strconv"
	"testing"

	"github.com/stretchr/testify/require"
	appsv1 "k8s.io/api/apps/v1"
	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/serializer"
	"k8s.io/apimachinery/pkg/util/yaml"
)

// decode refuses unknown kinds, unknown or repeated fields, and wrong types.
func decode(t *testing.T, document []byte) (runtime.Object, error) {
	scheme := runtime.NewScheme()
	require.NoError(t, errors.Join(corev1.AddToScheme(scheme), appsv1.AddToScheme(scheme), batchv1.AddToScheme(scheme)))
	object, _, err := serializer.NewCodecFactory(scheme, serializer.EnableStrict).UniversalDeserializer().Decode(document, nil, nil)
	return object, err
}

func decodeFile(t *testing.T, path string) []runtime.Object {
	file, err := os.Open(path)
	require.NoError(t, err)
	defer file.Close()
	var objects []runtime.Object
	documents := yaml.NewYAMLReader(bufio.NewReader(file))
	for {
		document, err := documents.Read()
		if errors.Is(err, io.EOF) {
			return objects
		}
		require.NoError(t, err)
		object, err := decode(t, document)
		require.NoError(t, err, path)
		objects = append(objects, object)
	}
}

func TestManifestsMatchTheAPITypes(t *testing.T) {
	paths, err := filepath.Glob("../*.yaml")
	require.NoError(t, err)
	require.NotEmpty(t, paths)
	for _, path := range paths {
		require.NotEmpty(t, decodeFile(t, path), path)
	}
}

func TestDecodingIsStrict(t *testing.T) {
	_, err := decode(t, []byte("apiVersion: batch/v1\nkind: Job\nspec:\n  completion: 4\n"))
	require.ErrorContains(t, err, `unknown field "spec.completion"`)
}

func TestJobRanksCanFindEachOther(t *testing.T) {
	objects := decodeFile(t, "../job.yaml")
	service, job := objects[0].(*corev1.Service), objects[1].(*batchv1.Job)
	pod := job.Spec.Template.Spec
	env := map[string]string{}
	for _, variable := range pod.Containers[0].Env {
		env[variable.Name] = variable.Value
	}
	require.Equal(t, batchv1.IndexedCompletion, *job.Spec.CompletionMode)
	require.Equal(t, *job.Spec.Completions, *job.Spec.Parallelism)
	require.Equal(t, strconv.Itoa(int(*job.Spec.Completions)), env["WORLD_SIZE"])
	require.Equal(t, job.Name, service.Spec.Selector[batchv1.JobNameLabel])
	require.Equal(t, service.Name, pod.Subdomain)
	require.Equal(t, job.Name+"-0."+service.Name, env["MASTER_ADDR"])
}
