package compat

import (
	"fmt"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/reflect/protoregistry"

	_ "github.com/ckpt/ckpt/ps/server" // registers ps.proto
)

// rpcAPI lists the parameter server's calls, and the number and type of each field.
func rpcAPI(t *testing.T) []string {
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
