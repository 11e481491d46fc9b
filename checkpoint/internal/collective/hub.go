package collective

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"maps"
	"path"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/ckpt/ckpt/checkpoint/internal/peer"
)

// HubOp is the Op of the requests that a Hub serves.
const HubOp = "hub"

// A Hub holds the ranks' messages in rank 0's memory. The zero Hub is empty.
type Hub struct {
	mu   sync.Mutex
	root node
	// waits are by name. Ranks that wait for the same thing share one.
	waits map[awaited]chan struct{}
}

type node struct {
	message  json.RawMessage
	children map[string]*node
}

// awaited is a message or, with a count, a folder that has so many.
type awaited struct {
	Name  string `json:"name"`
	Count int    `json:"count,omitempty"`
}

type hubRequest struct {
	Verb string `json:"verb"`
	awaited
	Message json.RawMessage `json:"message,omitempty"`
	Limit   time.Duration   `json:"limit,omitempty"`
}

// Serve is a [peer.Handler].
func (h *Hub) Serve(ctx context.Context, r peer.Request) (io.ReadCloser, error) {
	var request hubRequest
	if err := json.Unmarshal(r.Args, &request); err != nil {
		return nil, err
	}
	reply, err := h.do(ctx, request)
	return io.NopCloser(bytes.NewReader(reply)), err
}

func (h *Hub) do(ctx context.Context, r hubRequest) ([]byte, error) {
	if r.Verb == "await" {
		return nil, h.await(ctx, r.awaited, r.Limit)
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	switch r.Verb {
	case "publish":
		h.publish(r.Name, r.Message)
		return nil, nil
	case "read":
		return h.find(r.Name, false).message, nil
	case "list":
		return json.Marshal(slices.Sorted(maps.Keys(h.find(r.Name, false).children)))
	case "remove":
		delete(h.find(path.Dir(r.Name), false).children, path.Base(r.Name))
		maps.DeleteFunc(h.waits, func(a awaited, _ chan struct{}) bool { return strings.HasPrefix(a.Name, r.Name+"/") })
		return nil, nil
	}
	return nil, fmt.Errorf("unknown request %q", r.Verb)
}

// find returns an empty node for a name that is missing, which it adds if mustAdd is set.
func (h *Hub) find(name string, mustAdd bool) *node {
	n := &h.root
	for element := range strings.SplitSeq(name, "/") {
		child := n.children[element]
		if child == nil {
			child = &node{}
		}
		if mustAdd && n.children == nil {
			n.children = map[string]*node{}
		}
		if mustAdd {
			n.children[element] = child
		}
		n = child
	}
	return n
}

func (h *Hub) publish(name string, message json.RawMessage) {
	h.find(name, true).message = message
	folder := path.Dir(name)
	for _, a := range []awaited{{Name: name}, {folder, len(h.find(folder, false).children)}} {
		if h.waits[a] != nil {
			close(h.waits[a])
			delete(h.waits, a)
		}
	}
}

// await is no failure if the limit passes.
func (h *Hub) await(ctx context.Context, a awaited, limit time.Duration) error {
	h.mu.Lock()
	if n := h.find(a.Name, false); n.message != nil || a.Count > 0 && len(n.children) >= a.Count {
		h.mu.Unlock()
		return nil
	}
	if h.waits == nil {
		h.waits = map[awaited]chan struct{}{}
	}
	if h.waits[a] == nil {
		h.waits[a] = make(chan struct{})
	}
	arrived := h.waits[a]
	h.mu.Unlock()
	select {
	case <-arrived:
	case <-time.After(limit):
	case <-ctx.Done():
	}
	return context.Cause(ctx)
}
