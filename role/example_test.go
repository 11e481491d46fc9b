package role_test

import (
	"fmt"
	"log"

	"github.com/ckpt/ckpt/role"
)

func ExampleDetect() {
	// What srun gives the third of four tasks. A program leaves Getenv unset.
	srun := map[string]string{
		"SLURM_PROCID": "2", "SLURM_STEP_NUM_TASKS": "4",
		"SLURM_JOB_ID": "81", "SLURM_STEP_ID": "0", "SLURM_RESTART_COUNT": "1",
	}
	me, err := role.Detect(role.Options{Getenv: func(name string) string { return srun[name] }})
	if err != nil {
		log.Fatal(err)
	}
	launch, err := me.Launch()
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(me.Kind, me.Rank, "of", me.WorldSize, launch)
	// Output: TRAINER 2 of 4 slurm-81-1-0
}
