package compat

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/reflect/protoregistry"

	_ "github.com/ckpt/ckpt/ps/server" // registers ps.proto
)

// rpcFile has a line for each call and each field.
const rpcFile = "rpc.txt"

func TestRPCsAreCompatible(t *testing.T) {
	current := currentRPCs(t)
	forEachRelease(t, func(t *testing.T, dir string) {
		for _, line := range readRPCs(t, dir) {
			if !slices.Contains(current, line) {
				t.Errorf("changed or removed: %s", line)
			}
		}
	})
}

func writeRPCs(t *testing.T, dir string) {
	text := strings.Join(currentRPCs(t), "\n") + "\n"
	require.NoError(t, os.WriteFile(filepath.Join(dir, rpcFile), []byte(text), 0o666))
}

func readRPCs(t *testing.T, dir string) []string {
	data, err := os.ReadFile(filepath.Join(dir, rpcFile))
	require.NoError(t, err)
	return strings.Split(strings.TrimSpace(string(data)), "\n")
}

// currentRPCs lists the parameter server's calls, and the number and type of each field.
func currentRPCs(t *testing.T) []string {
	file, err := protoregistry.GlobalFiles.FindFileByPath("ps.proto")
	require.NoError(t, err)
	lines := describeMessages(file.Messages())
	for i := range file.Services().Len() {
		methods := file.Services().Get(i).Methods()
		for j := range methods.Len() {
			m := methods.Get(j)
			lines = append(lines, fmt.Sprintf("rpc %s(%s) %s", m.FullName(), m.Input().Name(), m.Output().Name()))
		}
	}
	slices.Sort(lines)
	return lines
}

func describeMessages(messages protoreflect.MessageDescriptors) (lines []string) {
	for i := range messages.Len() {
		message := messages.Get(i)
		for j := range message.Fields().Len() {
			field := message.Fields().Get(j)
			kind := field.Kind().String()
			if field.Message() != nil {
				kind = string(field.Message().Name())
			}
			lines = append(lines, fmt.Sprintf("field %s = %d %s %s", field.FullName(), field.Number(), field.Cardinality(), kind))
		}
		lines = append(lines, describeMessages(message.Messages())...)
	}
	return lines
}
