package pystate

// momentKeys name the state that PyTorch's optimizers keep in the shape of its parameter.
var momentKeys = []string{"exp_avg", "momentum_buffer", "square_avg", "sum"}

// ParameterGroups returns the keys in each group of an optimizer's state_dict. ok is false
// for any other value. The keys are positions, or names as DCP's get_state_dict gives.
func ParameterGroups(d *Dict) (groups []*List, ok bool) {
	list, ok := d.Get("param_groups").(*List)
	for i := 0; ok && i < len(list.Items); i++ {
		group, _ := list.Items[i].(*Dict)
		var keys *List
		keys, ok = group.Get("params").(*List)
		groups = append(groups, keys)
	}
	return groups, ok
}

// noteOptimizer records what lets a load match an optimizer's state with the live
// parameters, in their order, and refuse the state of another model.
func (e *encoder) noteOptimizer(d *Dict) {
	groups, ok := ParameterGroups(d)
	state, hasState := d.Get("state").(*Dict)
	if !ok || !hasState {
		return
	}
	shapeOf := map[any]any{}
	for _, entry := range state.Entries {
		shapeOf[entry.Key] = momentShape(entry.Value)
	}
	byPosition, byName, names, count := &List{}, &Dict{}, &List{}, 0
	for _, group := range groups {
		names.Items = append(names.Items, group)
		for _, key := range group.Items {
			if _, isName := key.(string); isName {
				byName.Add(key, shapeOf[key])
			} else if shapeOf[key] != nil && len(byPosition.Items) == count { // the list may end early, and has no gaps
				byPosition.Items = append(byPosition.Items, shapeOf[key])
			}
			count++
		}
	}
	facts := []Entry{{"shapes", byPosition}}
	if count > 0 && len(byName.Entries) == count {
		facts, e.format = []Entry{{"shapes", byName}, {"groups", &Dict{Entries: []Entry{{"", names}}}}}, 2
	}
	e.optimizers.Add(Path(e.path), &Dict{Entries: facts})
}

// momentShape returns a *List, or nil if the entry does not tell its parameter's shape.
func momentShape(entry any) any {
	fields, _ := entry.(*Dict)
	for _, key := range momentKeys {
		if t, ok := fields.Get(key).(*Tensor); ok && t.Packed == "" {
			return Integers(t.Shape)
		}
	}
	return nil
}

// Integers returns a plain list.
func Integers(numbers []int64) *List {
	list := &List{}
	for _, n := range numbers {
		list.Items = append(list.Items, n)
	}
	return list
}
