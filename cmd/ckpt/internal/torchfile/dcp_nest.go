package torchfile

import (
	"errors"
	"strconv"

	"github.com/ckpt/ckpt/cmd/ckpt/internal/pystate"
)

var errPathsClash = errors.New("its path does not fit those of the others")

// A nest puts back together the dicts and lists that DCP has flattened.
type nest struct {
	root  *pystate.Dict
	dicts []*pystate.Dict
	// inner has the containers that put has made, and nil where it has put a value.
	inner map[slot]any
	// gapsLeft bounds the items of lists that no path leads to.
	gapsLeft int64
}

type slot struct{ container, key any }

func newNest(items int) *nest {
	root := &pystate.Dict{}
	return &nest{root: root, dicts: []*pystate.Dict{root}, inner: map[slot]any{}, gapsLeft: int64(items) + maxObjects}
}

func (n *nest) put(path []any, value any) error {
	var container any = n.root
	for i, key := range path {
		at := slot{container, key}
		inner, isTaken := n.inner[at]
		if isTaken && (inner == nil || i == len(path)-1) {
			return errPathsClash
		}
		if !isTaken {
			child := value
			if i < len(path)-1 {
				inner = n.newContainer(path[i+1])
				child = inner
			}
			if err := n.set(at, child); err != nil {
				return err
			}
			n.inner[at] = inner
		}
		container = inner
	}
	return nil
}

func (n *nest) newContainer(key any) any {
	if _, isPosition := key.(int64); isPosition {
		return &pystate.List{}
	}
	n.dicts = append(n.dicts, &pystate.Dict{})
	return n.dicts[len(n.dicts)-1]
}

func (n *nest) set(at slot, value any) error {
	list, isList := at.container.(*pystate.List)
	if !isList {
		at.container.(*pystate.Dict).Add(at.key, value)
		return nil
	}
	position, isPosition := at.key.(int64)
	if !isPosition || position < 0 || position-int64(len(list.Items)) >= n.gapsLeft {
		return errPathsClash
	}
	for ; int64(len(list.Items)) <= position; n.gapsLeft-- {
		list.Items = append(list.Items, nil)
	}
	list.Items[position] = value
	return nil
}

// finish repairs the optimizers. DCP drops a state that is empty, and turns positions into text.
func (n *nest) finish() *pystate.Dict {
	for _, dict := range n.dicts {
		groups, isOptimizer := pystate.ParameterGroups(dict)
		if !isOptimizer {
			continue
		}
		if dict.Get("state") == nil {
			dict.Add("state", &pystate.Dict{})
		}
		if state, ok := dict.Get("state").(*pystate.Dict); ok {
			restorePositions(state, groups)
		}
	}
	return n.root
}

func restorePositions(state *pystate.Dict, groups []*pystate.List) {
	positions := map[any]int64{}
	for _, group := range groups {
		for _, key := range group.Items {
			if position, ok := key.(int64); ok {
				positions[strconv.FormatInt(position, 10)] = position
			}
		}
	}
	for i, entry := range state.Entries {
		if position, ok := positions[entry.Key]; ok {
			state.Entries[i].Key = position
		}
	}
}
