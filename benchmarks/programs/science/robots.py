"""Rigid bodies in MuJoCo's MJX."""

from pathlib import Path

import jax
import mujoco
import numpy as np
from mujoco import mjx

from benchmarks.programs.common import program, scaled


def _quadruped_xml():
    legs, motors = [], []
    for i, (x, y) in enumerate([(1, 1), (-1, 1), (-1, -1), (1, -1)]):
        legs.append(f"""
        <body pos="{0.18 * x} {0.18 * y} 0">
          <joint name="hip{i}" axis="0 0 1" range="-35 35"/>
          <geom fromto="0 0 0 {0.2 * x} {0.2 * y} 0"/>
          <body pos="{0.2 * x} {0.2 * y} 0">
            <joint name="knee{i}" axis="{-y} {x} 0" range="-40 40"/>
            <geom fromto="0 0 0 {0.15 * x} {0.15 * y} -0.4" contype="1"/>
          </body>
        </body>""")
        motors += [f'<motor joint="{name}{i}" gear="20"/>' for name in ("hip", "knee")]
    return f"""
    <mujoco>
      <option timestep="0.005" iterations="4" ls_iterations="8"/>
      <default>
        <joint armature="0.5" damping="1"/>
        <geom type="capsule" size="0.06" density="200" contype="0" conaffinity="0"/>
      </default>
      <worldbody>
        <geom type="plane" size="20 20 1" conaffinity="1"/>
        <body pos="0 0 0.455"><freejoint/><geom type="sphere" size="0.22"/>{"".join(legs)}</body>
      </worldbody>
      <actuator>{"".join(motors)}</actuator>
    </mujoco>"""


def _mjx_rollout(host_model, steps):
    model = mjx.put_model(host_model)
    blank = mjx.make_data(model)

    def rollout(velocity, control):
        data = blank.replace(qvel=velocity, ctrl=control)
        if steps == 1:
            data = mjx.step(model, data)
        else:
            data = jax.lax.scan(lambda d, _: (mjx.step(model, d), None), data, length=steps)[0]
        return data.qpos, data.qvel

    return rollout


@program
def mjx_quadruped_batch(rng, size):
    """One step of 256 ant-like robots that stand on a plane."""
    model, n = mujoco.MjModel.from_xml_string(_quadruped_xml()), scaled(256, size)
    return jax.vmap(_mjx_rollout(model, 1)), (
        np.float32(rng.normal(0, 0.1, (n, model.nv))),
        np.float32(rng.uniform(-1, 1, (n, model.nu))),
    )


@program
def mjx_quadruped_gradient_f64(rng, size):
    """The gradient of a 10-step rollout with respect to the controls, for 16 robots."""
    model, n = mujoco.MjModel.from_xml_string(_quadruped_xml()), scaled(16, size)
    model.opt.iterations = 1  # MJX's solver has no reverse mode otherwise
    rollout = _mjx_rollout(model, 10)
    return jax.vmap(jax.grad(lambda velocity, control: (rollout(velocity, control)[1] ** 2).sum(), 1)), (
        rng.normal(0, 0.1, (n, model.nv)),
        rng.uniform(-1, 1, (n, model.nu)),
    )


def _humanoid():
    path = Path(mjx.__file__).parent / "test_data/humanoid/humanoid.xml"
    return mujoco.MjModel.from_xml_path(str(path))


@program
def mjx_humanoid_batch(rng, size):
    """One step of 1,024 humanoids."""
    model, n = _humanoid(), scaled(1024, size)
    return jax.vmap(_mjx_rollout(model, 1)), (
        np.float32(rng.normal(0, 0.1, (n, model.nv))),
        np.float32(rng.uniform(-0.2, 0.2, (n, model.nu))),
    )
