package role

import (
	"fmt"
	"net"
	"slices"
	"strings"
)

const (
	serversVar       = "PADDLE_PSERVERS_IP_PORT_LIST"
	trainersVar      = "PADDLE_TRAINER_ENDPOINTS"
	trainerCountVar  = "PADDLE_TRAINERS_NUM"
	trainerIDVar     = "PADDLE_TRAINER_ID"
	heterTrainersVar = "PADDLE_ALL_HETER_TRAINER_IP_PORT_LIST"
	previousStageVar = "PADDLE_PREVIOUS_HETER_TRAINER_IP_PORT_LIST"
	nextStageVar     = "PADDLE_NEXT_HETER_TRAINER_IP_PORT_LIST"
	stageSizesVar    = "PADDLE_STAGE_TRAINERS_NUM"
)

// underPaddle is false for a single trainer with no servers: a lone worker.
func underPaddle(e *env) bool {
	return e.has(serversVar) || e.number(trainerCountVar).value > 1 || paddleKind(e) != Trainer
}

func paddleKind(e *env) Kind {
	switch kind := Kind(strings.ToUpper(e.text("TRAINING_ROLE"))); kind {
	case Trainer, Server, HeterTrainer, Coordinator:
		return kind
	case "":
	default:
		e.failf("TRAINING_ROLE=%q is not TRAINER, PSERVER, HETER_TRAINER or COORDINATOR", e.text("TRAINING_ROLE"))
	}
	return Trainer
}

// paddleJob reads what the variables say of the whole job, and which kind of
// process this is.
func paddleJob(e *env) Role {
	r := Role{
		Kind:          paddleKind(e),
		Launcher:      "paddle",
		Endpoint:      ownEndpoint(e),
		Servers:       e.endpoints(serversVar),
		Trainers:      e.endpoints(trainersVar),
		HeterTrainers: e.endpoints(heterTrainersVar),
		launch:        schedulerLaunch(e),
		launchHint:    "Paddle's variables hold no such value",
	}
	r.Nodes = countHosts(r.Trainers)
	who := "TRAINING_ROLE=" + string(r.Kind)
	if len(r.Servers) > 0 {
		e.require(serversVar, "TRAINING_ROLE")
	}
	if r.Kind != Trainer {
		e.require(who, serversVar)
	}
	e.require(who, trainerCountVar)
	trainers := e.number(trainerCountVar)
	r.Workers = trainers.value + len(r.HeterTrainers)
	if r.Trainers != nil && len(r.Trainers) != trainers.value {
		e.failf("%v contradicts %s, which lists %d", trainers, trainersVar, len(r.Trainers))
	}
	return r
}

// paddle finds this process's rank among the servers, or among the trainers.
func paddle(e *env, given placement) placement {
	r := paddleJob(e)
	who := "TRAINING_ROLE=" + string(r.Kind)
	trainers := e.number(trainerCountVar)
	position := func(name string, endpoints []string) number {
		if given.rank.isSet() {
			return number{}
		}
		e.require(who, name, "POD_IP", "PADDLE_PORT")
		i := slices.Index(endpoints, r.Endpoint)
		if i < 0 {
			e.failf("POD_IP and PADDLE_PORT give %q, which is not in %s", r.Endpoint, name)
		}
		return number{i, "the position in " + name}
	}
	var p placement
	switch r.Kind {
	case Coordinator:
		return placement{role: r}
	case Server:
		return placement{position(serversVar, r.Servers), number{len(r.Servers), "the length of " + serversVar}, r}
	case HeterTrainer:
		p.rank = position(heterTrainersVar, r.HeterTrainers)
		p.rank.value += trainers.value
	case Trainer:
		if !given.rank.isSet() {
			e.require(who, trainerIDVar)
			p.rank = e.number(trainerIDVar)
			place(e, p.rank, trainers)
		}
	}
	p.size = trainers
	if len(r.HeterTrainers) > 0 {
		p.size = number{r.Workers, trainerCountVar + " plus the length of " + heterTrainersVar}
		r.Pipeline = pipeline(e, r.Kind, trainers, p.size)
	}
	p.role = r
	return p
}

func ownEndpoint(e *env) string {
	if !e.has("POD_IP") || !e.has("PADDLE_PORT") {
		return ""
	}
	return e.parseEndpoint("POD_IP and PADDLE_PORT", net.JoinHostPort(e.text("POD_IP"), e.text("PADDLE_PORT")))
}

func countHosts(endpoints []string) int {
	hosts := map[string]bool{}
	for _, endpoint := range endpoints {
		hosts[endpoint[:strings.LastIndex(endpoint, ":")]] = true
	}
	return len(hosts)
}

func pipeline(e *env, kind Kind, ordinary, all number) Pipeline {
	who := fmt.Sprintf("a %s in a heterogeneous job", kind)
	e.require(who, "STAGE_ID", "STAGE_NUM")
	stage, stages := e.number("STAGE_ID"), e.number("STAGE_NUM")
	p := Pipeline{
		Stage:    stage.value,
		Stages:   stages.value,
		Trainers: e.numbers(stageSizesVar),
		Previous: e.endpoints(previousStageVar),
		Next:     e.endpoints(nextStageVar),
	}
	if kind == HeterTrainer {
		e.require(who, previousStageVar, "HETER_DEVICE_TYPE")
		p.Device = device(e)
	} else {
		e.require(who, nextStageVar)
	}

	total := 0
	for _, n := range p.Trainers {
		total += n
	}
	switch {
	case p.Stage < 1 || p.Stage > p.Stages:
		e.failf("%v contradicts %v: stages run from 1 to %d", stage, stages, p.Stages)
	case (p.Stage == 1) != (kind == Trainer):
		e.failf("%v contradicts TRAINING_ROLE=%s: ordinary trainers, and only they, are stage 1", stage, kind)
	case p.Trainers == nil:
	case len(p.Trainers) != p.Stages:
		e.failf("%v contradicts %s, which lists %d", stages, stageSizesVar, len(p.Trainers))
	case p.Trainers[0] != ordinary.value:
		e.failf("%v contradicts %s, which starts with %d", ordinary, stageSizesVar, p.Trainers[0])
	case total != all.value:
		e.failf("%s adds up to %d, but %s is %d", stageSizesVar, total, all.source, all.value)
	}
	return p
}

func device(e *env) string {
	switch kind := strings.ToLower(e.text("HETER_DEVICE_TYPE")); kind {
	case "cpu":
		return kind
	case "gpu", "xpu":
		name := "FLAGS_selected_" + kind + "s"
		selected := e.numbers(name)
		if len(selected) > 1 {
			e.failf("%s lists %d devices, but a trainer uses one", name, len(selected))
		}
		return fmt.Sprintf("%s:%d", kind, append(selected, 0)[0])
	default:
		e.failf("HETER_DEVICE_TYPE=%q is not cpu, gpu or xpu", kind)
		return ""
	}
}
